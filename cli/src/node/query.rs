//! From a query's text to what Tantivy runs.

use shardwire::{Code, Failure};
use tantivy::query::{Query, QueryParser, QueryParserError};
use tantivy::query_grammar::{self, Occur, UserInputAst, UserInputLeaf};

const MAX_BYTES: usize = 16 << 10;
/// Tantivy's parser calls itself for each bracket and each NOT.
const MAX_NESTING: usize = 64;

pub fn parse(parser: &QueryParser, text: &str) -> Result<Box<dyn Query>, Failure> {
    let invalid = |cause: &str| {
        Failure::permanent(Code::INVALID_REQUEST, format!("the query is not valid: {cause}"))
    };
    let nots = text.split_whitespace().filter(|word| word.ends_with("NOT")).count();
    if text.len() > MAX_BYTES || text.matches('(').count() + nots > MAX_NESTING {
        return Err(invalid(&format!(
            "it may have {MAX_BYTES} bytes, and {MAX_NESTING} brackets and NOTs; shorten it"
        )));
    }
    let mut tree = query_grammar::parse_query(text).map_err(|_| {
        invalid("check its brackets, and put words with punctuation in double quotes")
    })?;
    complete_negations(&mut tree);
    parser.build_query_from_user_input_ast(tree).map_err(|error| {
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

/// In Tantivy a clause that only excludes matches nothing, so `a AND NOT b` would never match.
/// This gives each such clause all the documents to exclude from, with no score.
fn complete_negations(tree: &mut UserInputAst) {
    match tree {
        UserInputAst::Leaf(_) => {}
        UserInputAst::Boost(inner, _) => complete_negations(inner),
        UserInputAst::Clause(parts) => {
            for (occur, part) in parts.iter_mut() {
                // `a NOT b` is `a -b`, which Tantivy's parser knows only outside a boost.
                if let (None, Some(excluded)) = (*occur, negated(part)) {
                    (*occur, *part) = (Some(Occur::MustNot), excluded.clone());
                }
                complete_negations(part);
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
