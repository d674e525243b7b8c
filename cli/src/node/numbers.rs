//! Mends what Tantivy's query parser gets wrong about numbers and ranges.

use tantivy::query_grammar::{UserInputBound, UserInputLeaf};
use tantivy::schema::{Schema, Type};

use super::syntax;

/// Gives the values their hidden characters back, and makes `-0.0` and `[* TO *]` match what they say.
/// Takes single quotes off a range's bounds, as the grammar does for any other value. Fails with
/// the cause if Tantivy would misread the leaf even so.
pub fn mend(leaf: &mut UserInputLeaf, schema: &Schema) -> Result<(), &'static str> {
    if let UserInputLeaf::Range { lower, upper, .. } = leaf {
        unquote(lower)?;
        unquote(upper)?;
    }
    let entry = |name: &Option<String>| {
        Some(schema.get_field_entry(schema.get_field(name.as_deref()?).ok()?))
    };
    let mend_value = |name: &Option<String>, value: &mut String| {
        *value = syntax::reveal(value);
        let is_f64 = entry(name).is_some_and(|entry| entry.field_type().value_type() == Type::F64);
        // The index has every zero as 0.
        if is_f64 && value.parse() == Ok(0.0_f64) {
            *value = "0".to_owned();
        }
    };
    match leaf {
        UserInputLeaf::Literal(literal) => mend_value(&literal.field_name, &mut literal.phrase),
        UserInputLeaf::Set { field, elements } => {
            elements.iter_mut().for_each(|value| mend_value(field, value));
        }
        UserInputLeaf::Range {
            field,
            lower: lower @ UserInputBound::Unbounded,
            upper: UserInputBound::Unbounded,
        } => match entry(field) {
            Some(entry) if entry.is_fast() => {
                *leaf = UserInputLeaf::Exists { field: entry.name().to_owned() };
            }
            // No word of a text sorts before this one.
            _ => *lower = UserInputBound::Inclusive("0".to_owned()),
        },
        UserInputLeaf::Range { field, lower, upper } => {
            for bound in [lower, upper] {
                if let UserInputBound::Inclusive(value) | UserInputBound::Exclusive(value) = bound {
                    mend_value(field, value);
                }
            }
        }
        UserInputLeaf::All | UserInputLeaf::Exists { .. } | UserInputLeaf::Regex { .. } => {}
    }
    Ok(())
}

fn unquote(bound: &mut UserInputBound) -> Result<(), &'static str> {
    let (UserInputBound::Inclusive(value) | UserInputBound::Exclusive(value)) = bound else {
        return Ok(());
    };
    if value == "*" {
        // The grammar knows an open end only in brackets, and not in `tag:>*`.
        *bound = UserInputBound::Unbounded;
    } else if let Some(quoted) = value.strip_prefix('\'').and_then(|it| it.strip_suffix('\'')) {
        let (mut chars, mut bare) = (quoted.chars(), String::new());
        while let Some(c) = chars.next() {
            bare.push(if c == '\\' { chars.next().unwrap_or(c) } else { c });
        }
        if bare == "*" {
            return Err(
                "a range's bound cannot be a quoted star; for an open end, drop the quotes",
            );
        }
        *value = bare;
    } else if has_suffix(value) {
        return Err(
            "nothing can follow a bound; for a boost write (tag:>=b)^2, or put the bound in single quotes",
        );
    }
    Ok(())
}

/// Whether a bound that is not wholly quoted goes on with a boost, or with a slop after its quotes.
fn has_suffix(bound: &str) -> bool {
    let is_boost =
        |(before, boost): (&str, &str)| !before.is_empty() && boost.parse::<f64>().is_ok();
    bound.rsplit_once('^').is_some_and(is_boost)
        || bound.strip_prefix('\'').is_some_and(|rest| rest.contains("'~"))
}
