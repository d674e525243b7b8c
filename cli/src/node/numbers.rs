//! Mends what Tantivy's query parser gets wrong about numbers and ranges.

use tantivy::query_grammar::{UserInputBound, UserInputLeaf};
use tantivy::schema::{Schema, Type};

/// Stands for a number's minus sign while the query is parsed. It is no character of any text.
const MINUS: char = '\u{fdd0}';

/// The parser ends a negative number before its exponent, and reads `p:-1e5` as `p:-1 e5`. With the
/// sign hidden it is a word, which is read whole.
pub fn hide_signs(text: &str) -> String {
    let mut hidden = String::with_capacity(text.len());
    let (mut last, mut quote, mut is_in_brackets, mut is_at_value) = (' ', None, false, false);
    for (at, c) in text.char_indices() {
        let is_sign = c == '-'
            && (is_in_brackets || is_at_value)
            && text[at + 1..].starts_with(|next: char| next.is_ascii_digit() || next == '.');
        hidden.push(if is_sign { MINUS } else { c });
        let is_plain = last != '\\' && quote.is_none();
        match c {
            _ if last != '\\' && quote == Some(c) => quote = None,
            '"' | '\'' if is_plain => quote = Some(c),
            '[' | '{' | ']' | '}' if is_plain => is_in_brackets = matches!(c, '[' | '{'),
            _ => {}
        }
        is_at_value = match c {
            ':' => is_plain,
            '<' | '>' => is_at_value || last.is_whitespace() || last == '(',
            _ => is_at_value && (c == '=' || c.is_whitespace()),
        };
        last = c;
    }
    hidden
}

/// Gives the values their signs back, and makes `-0.0` and `[* TO *]` match what they say.
pub fn mend(leaf: &mut UserInputLeaf, schema: &Schema) {
    let entry = |name: &Option<String>| {
        Some(schema.get_field_entry(schema.get_field(name.as_deref()?).ok()?))
    };
    let mend_value = |name: &Option<String>, value: &mut String| {
        *value = value.replace(MINUS, "-");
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
}
