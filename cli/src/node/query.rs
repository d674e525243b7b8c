//! From a query's text to what Tantivy runs.

use shardwire::{Code, Failure};
use tantivy::Searcher;
use tantivy::query::{
    BooleanQuery, EmptyQuery, PhrasePrefixQuery, Query, QueryParser, QueryParserError,
};
use tantivy::query_grammar::{Occur, UserInputAst, UserInputLeaf};
use tantivy::schema::Schema;

use super::prefixes::Prefixes;
use super::score::ScoreTree;
use super::{numbers, syntax};

const MAX_BYTES: usize = 16 << 10;
/// Tantivy's parser calls itself for each bracket and each NOT.
const MAX_NESTING: usize = 64;
/// A score is an `f32`, which ends at about 3e38. This leaves room for the sum that is boosted.
const MAX_BOOST: f64 = 1e30;

pub struct ParsedQuery {
    pub matches: Box<dyn Query>,
    pub scores: ScoreTree<Box<dyn Query>>,
    pub has_slop: bool,
}

pub fn parse(
    parser: &QueryParser,
    snapshot: &Searcher,
    text: &str,
) -> Result<ParsedQuery, Failure> {
    let nots = text.split_whitespace().filter(|word| word.ends_with("NOT")).count();
    if text.len() > MAX_BYTES || text.matches('(').count() + nots > MAX_NESTING {
        return Err(invalid(&format!(
            "it may have {MAX_BYTES} bytes, and {MAX_NESTING} brackets and NOTs; shorten it"
        )));
    }
    if syntax::has_stand_in(text) {
        return Err(invalid("it has one of the noncharacters U+FDD0 to U+FDD4; leave that out"));
    }
    let mut tree = syntax::parse(text).ok_or_else(|| {
        invalid("check its brackets, and put words with punctuation in double quotes")
    })?;
    if greatest_boost(&tree) > MAX_BOOST {
        return Err(invalid(&format!(
            "its boosts multiply to more than {MAX_BOOST:e}; lower them"
        )));
    }
    mend(&mut tree, snapshot.schema()).map_err(invalid)?;
    // Tantivy checks the query as a whole. What it builds is not used, because the phrases within
    // its boosts cannot be reached.
    parser.build_query_from_user_input_ast(tree.clone()).map_err(explain)?;
    let scores = scores(parser, &mut Prefixes::new(snapshot), tree)?;
    let scores = scores.unwrap_or(ScoreTree::Clause(Vec::new()));
    Ok(ParsedQuery { matches: scores.matches(), scores, has_slop: text.contains('~') })
}

fn invalid(cause: &str) -> Failure {
    Failure::permanent(Code::INVALID_REQUEST, format!("the query is not valid: {cause}"))
}

fn explain(error: QueryParserError) -> Failure {
    invalid(&match error {
        QueryParserError::FieldDoesNotExist(name) => format!(
            "{name:?} is not in the nodes' --mapping; if it is no field, put it in double quotes"
        ),
        QueryParserError::ExpectedInt(_) | QueryParserError::ExpectedFloat(_) => {
            "a field's value is not a number of that field's type".to_owned()
        }
        error => error.to_string(),
    })
}

/// The most that any score is multiplied by. A boost below 1 cannot undo an overflow within it.
fn greatest_boost(tree: &UserInputAst) -> f64 {
    match tree {
        UserInputAst::Leaf(_) => 1.0,
        UserInputAst::Boost(inner, boost) => greatest_boost(inner) * f64::max(**boost, 1.0),
        UserInputAst::Clause(parts) => {
            parts.iter().map(|(_, part)| greatest_boost(part)).fold(1.0, f64::max)
        }
    }
}

/// `None` for a part without any word, which Tantivy leaves out of its clause.
fn scores(
    parser: &QueryParser,
    prefixes: &mut Prefixes<'_>,
    tree: UserInputAst,
) -> Result<Option<ScoreTree<Box<dyn Query>>>, Failure> {
    Ok(match tree {
        UserInputAst::Leaf(leaf) => leaf_scores(parser, prefixes, &leaf)?,
        UserInputAst::Boost(inner, boost) => scores(parser, prefixes, *inner)?
            .map(|inner| ScoreTree::Boost(Box::new(inner), *boost as f32)),
        UserInputAst::Clause(parts) => {
            let mut kept = Vec::new();
            for (occur, part) in parts {
                let part = scores(parser, prefixes, part)?;
                kept.extend(part.map(|part| (occur.unwrap_or(Occur::Should), part)));
            }
            (!kept.is_empty()).then_some(ScoreTree::Clause(kept))
        }
    })
}

fn leaf_scores(
    parser: &QueryParser,
    prefixes: &mut Prefixes<'_>,
    leaf: &UserInputLeaf,
) -> Result<Option<ScoreTree<Box<dyn Query>>>, Failure> {
    let query = parser.build_query_from_user_input_ast(leaf.clone().into()).map_err(explain)?;
    if query.is::<EmptyQuery>() {
        return Ok(None);
    }
    let mut in_one_field = |mut query: Box<dyn Query>| {
        let field = query.downcast_ref().map(PhrasePrefixQuery::field);
        if let (UserInputLeaf::Literal(literal), Some(field)) = (leaf, field) {
            query = Box::new(prefixes.phrase(field, &literal.phrase)?);
        }
        Ok::<_, Failure>(ScoreTree::Leaf(query))
    };
    // A word without a field is looked for in each text field.
    let Some(fields) = query.downcast_ref::<BooleanQuery>() else {
        return in_one_field(query).map(Some);
    };
    let mut parts = Vec::new();
    for (occur, query) in fields.clauses() {
        parts.push((*occur, in_one_field(query.box_clone())?));
    }
    Ok(Some(ScoreTree::Clause(parts)))
}

/// In Tantivy a clause that only excludes matches nothing, so `a AND NOT b` would never match.
/// This gives each such clause all the documents to exclude from, with no score.
fn mend(tree: &mut UserInputAst, schema: &Schema) -> Result<(), &'static str> {
    match tree {
        UserInputAst::Leaf(leaf) => numbers::mend(leaf, schema),
        UserInputAst::Boost(inner, _) => mend(inner, schema),
        UserInputAst::Clause(parts) => {
            for (occur, part) in parts.iter_mut() {
                // `a NOT b` is `a -b`.
                if let (None, Some(excluded)) = (*occur, negated(part)) {
                    (*occur, *part) = (Some(Occur::MustNot), excluded.clone());
                }
                mend(part, schema)?;
            }
            if !parts.is_empty() && parts.iter().all(|(occur, _)| *occur == Some(Occur::MustNot)) {
                let all = UserInputAst::Boost(Box::new(UserInputLeaf::All.into()), 0.0.into());
                parts.push((Some(Occur::Must), all));
            }
            Ok(())
        }
    }
}

/// What `tree` excludes, if it does nothing else.
fn negated(tree: &UserInputAst) -> Option<&UserInputAst> {
    match tree {
        UserInputAst::Boost(inner, _) => negated(inner),
        UserInputAst::Clause(parts) => match &parts[..] {
            [(Some(Occur::MustNot), excluded)] => Some(excluded),
            [(None, only)] => negated(only),
            _ => None,
        },
        UserInputAst::Leaf(_) => None,
    }
}
