//! From a query's text to what Tantivy runs.

use shardwire::{Code, Failure};
use tantivy::query::{BooleanQuery, EmptyQuery, Query, QueryParser, QueryParserError};
use tantivy::query_grammar::{self, Occur, UserInputAst, UserInputLeaf};
use tantivy::schema::Schema;

use super::numbers;
use super::score::ScoreTree;

const MAX_BYTES: usize = 16 << 10;
/// Tantivy's parser calls itself for each bracket and each NOT.
const MAX_NESTING: usize = 64;

pub struct ParsedQuery {
    pub matches: Box<dyn Query>,
    pub scores: ScoreTree<Box<dyn Query>>,
    pub has_slop: bool,
}

pub fn parse(parser: &QueryParser, schema: &Schema, text: &str) -> Result<ParsedQuery, Failure> {
    let invalid = |cause: &str| {
        Failure::permanent(Code::INVALID_REQUEST, format!("the query is not valid: {cause}"))
    };
    let nots = text.split_whitespace().filter(|word| word.ends_with("NOT")).count();
    if text.len() > MAX_BYTES || text.matches('(').count() + nots > MAX_NESTING {
        return Err(invalid(&format!(
            "it may have {MAX_BYTES} bytes, and {MAX_NESTING} brackets and NOTs; shorten it"
        )));
    }
    let mut tree = query_grammar::parse_query(&numbers::hide_signs(text)).map_err(|_| {
        invalid("check its brackets, and put words with punctuation in double quotes")
    })?;
    mend(&mut tree, schema);
    let parsed = parser.build_query_from_user_input_ast(tree.clone()).and_then(|matches| {
        let scores = scores(parser, tree)?.unwrap_or(ScoreTree::Clause(Vec::new()));
        Ok(ParsedQuery { matches, scores, has_slop: text.contains('~') })
    });
    parsed.map_err(|error| {
        invalid(&match error {
            QueryParserError::FieldDoesNotExist(name) => format!(
                "{name:?} is not in the nodes' --mapping; if it is no field, put it in double quotes"
            ),
            QueryParserError::ExpectedInt(_) | QueryParserError::ExpectedFloat(_) => {
                "a field's value is not a number of that field's type".to_owned()
            }
            error => error.to_string(),
        })
    })
}

/// `None` for a part without any word, which Tantivy leaves out of its clause.
fn scores(
    parser: &QueryParser,
    tree: UserInputAst,
) -> Result<Option<ScoreTree<Box<dyn Query>>>, QueryParserError> {
    Ok(match tree {
        UserInputAst::Leaf(_) => {
            let query = parser.build_query_from_user_input_ast(tree)?;
            // A word without a field is looked for in each text field.
            match query.downcast_ref::<BooleanQuery>() {
                Some(fields) => {
                    let leaf = |(occur, query): &(_, Box<dyn Query>)| {
                        (*occur, ScoreTree::Leaf(query.box_clone()))
                    };
                    Some(ScoreTree::Clause(fields.clauses().iter().map(leaf).collect()))
                }
                None => (!query.is::<EmptyQuery>()).then_some(ScoreTree::Leaf(query)),
            }
        }
        UserInputAst::Boost(inner, boost) => {
            scores(parser, *inner)?.map(|inner| ScoreTree::Boost(Box::new(inner), *boost as f32))
        }
        UserInputAst::Clause(parts) => {
            let mut kept = Vec::new();
            for (occur, part) in parts {
                kept.extend(
                    scores(parser, part)?.map(|part| (occur.unwrap_or(Occur::Should), part)),
                );
            }
            (!kept.is_empty()).then_some(ScoreTree::Clause(kept))
        }
    })
}

/// In Tantivy a clause that only excludes matches nothing, so `a AND NOT b` would never match.
/// This gives each such clause all the documents to exclude from, with no score.
fn mend(tree: &mut UserInputAst, schema: &Schema) {
    match tree {
        UserInputAst::Leaf(leaf) => numbers::mend(leaf, schema),
        UserInputAst::Boost(inner, _) => mend(inner, schema),
        UserInputAst::Clause(parts) => {
            for (occur, part) in parts.iter_mut() {
                // `a NOT b` is `a -b`, which Tantivy's parser knows only outside a boost.
                if let (None, Some(excluded)) = (*occur, negated(part)) {
                    (*occur, *part) = (Some(Occur::MustNot), excluded.clone());
                }
                mend(part, schema);
            }
            if !parts.is_empty() && parts.iter().all(|(occur, _)| *occur == Some(Occur::MustNot)) {
                let all = UserInputAst::Boost(Box::new(UserInputLeaf::All.into()), 0.0.into());
                parts.push((Some(Occur::Must), all));
            }
        }
    }
}

/// What `tree` excludes, if it does nothing else.
fn negated(tree: &UserInputAst) -> Option<&UserInputAst> {
    match tree {
        UserInputAst::Boost(inner, _) => negated(inner),
        UserInputAst::Clause(parts) => match &parts[..] {
            [(Some(Occur::MustNot), excluded)] => Some(excluded),
            _ => None,
        },
        UserInputAst::Leaf(_) => None,
    }
}
