//! Reads a JSON line: its id for the loader, and its values for the node.

use std::collections::HashSet;
use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::mapping::{FieldType, Mapping};

pub const MAX_ID_BYTES: usize = 512;
const MAX_KEYWORD_BYTES: usize = 32_766;
const MAX_DEPTH: usize = 64;

/// What a JSON string must be. Its escapes can spell half of a character.
const VALID_UNICODE: &str = "valid Unicode, without half a surrogate pair";

/// How much of a bad value an error shows.
const SHOWN_VALUE_CHARS: usize = 80;

/// One value to index. Text that no mapping covers has no field.
#[derive(Debug, PartialEq)]
pub enum Value {
    I64(i64),
    F64(f64),
    Text(String),
}

/// A JSON object's fields in order, with their values as they were written.
pub struct Object<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Object<'a> {
    pub fn parse(json: &'a str) -> Result<Self, String> {
        let mut reader = serde_json::Deserializer::from_str(json);
        let object =
            reader.deserialize_map(Fields).and_then(|object| reader.end().map(|()| object));
        let object = object.map_err(|error| {
            // Its own idea of the line is always 1.
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            format!("it is not one JSON object: {cause}; write one object on each line, or pass --format text")
        })?;
        let mut names = HashSet::new();
        match object.0.iter().find(|(name, _)| !names.insert(name.as_str())) {
            Some((name, _)) => Err(format!("field {name:?} is given twice; keep one")),
            None => Ok(object),
        }
    }

    /// The `id` field, unless it is missing or null. A number counts as it is written.
    pub fn id(&self) -> Result<Option<String>, String> {
        let Some(raw) = self.0.iter().find(|(name, _)| name == "id").map(|(_, raw)| raw.get())
        else {
            return Ok(None);
        };
        match scalar(raw).map_err(|expected| refuse("id", raw, expected))? {
            _ if raw == "null" => Ok(None),
            Some(id) if (1..=MAX_ID_BYTES).contains(&id.len()) && !raw.starts_with(['t', 'f']) => {
                Ok(Some(id))
            }
            _ => Err(refuse(
                "id",
                raw,
                format_args!("a number or a string of 1 to {MAX_ID_BYTES} bytes"),
            )),
        }
    }

    /// Each value to index, with its field if that is mapped.
    pub fn values(&self, mapping: &Mapping) -> Result<Vec<(Option<&str>, Value)>, String> {
        let mut values = Vec::new();
        for (name, raw) in &self.0 {
            let kind = mapping.get(name);
            let field = kind.map(|_| name.as_str());
            let read = walk(raw.get(), kind, MAX_DEPTH, &mut |value| values.push((field, value)));
            read.map_err(|(raw, expected)| refuse(name, raw, expected))?;
        }
        Ok(values)
    }
}

/// Finds the values in `raw`. An error has the one that does not fit, and what would.
fn walk<'a>(
    raw: &'a str,
    kind: Option<FieldType>,
    depth_left: usize,
    found: &mut impl FnMut(Value),
) -> Result<(), (&'a str, &'static str)> {
    let within = match (raw.as_bytes().first(), kind) {
        (Some(b'n'), _) => return Ok(()),
        (Some(b'['), _) => serde_json::from_str::<Vec<&RawValue>>(raw),
        (Some(b'{'), None) => serde_json::Deserializer::from_str(raw)
            .deserialize_map(Fields)
            .map(|object| object.0.into_iter().map(|(_, raw)| raw).collect()),
        (Some(b'"'), _) | (_, Some(_)) => {
            found(
                convert(raw, kind.unwrap_or(FieldType::Text))
                    .map_err(|expected| (raw, expected))?,
            );
            return Ok(());
        }
        _ => return Ok(()),
    };
    let depth_left = depth_left.checked_sub(1).ok_or((raw, "nested at most 64 deep"))?;
    let within = within.map_err(|_| (raw, VALID_UNICODE))?;
    within.into_iter().try_for_each(|inner| walk(inner.get(), kind, depth_left, found))
}

fn convert(raw: &str, kind: FieldType) -> Result<Value, &'static str> {
    let text = scalar(raw)?;
    match kind {
        FieldType::I64 => {
            let number = text.and_then(|text| whole_number(text.trim(), raw.starts_with('"')));
            number.map(Value::I64).ok_or("an i64")
        }
        FieldType::F64 => {
            let number = text.and_then(|text| text.trim().parse().ok());
            let finite = number.filter(|number: &f64| number.is_finite());
            // The index would tell -0 from 0, and adding 0 makes one of the other.
            finite.map(|number| Value::F64(number + 0.0)).ok_or("an f64")
        }
        FieldType::Keyword => {
            let short = text.filter(|text| text.len() <= MAX_KEYWORD_BYTES);
            short.map(Value::Text).ok_or("a keyword of at most 32,766 bytes")
        }
        FieldType::Text => text.map(Value::Text).ok_or("text"),
    }
}

/// Also takes `2001.0`, which is how a column with gaps leaves a data frame. In quotes, `"2.000"`
/// could as well be two thousand, so three zeros are refused.
fn whole_number(text: &str, is_quoted: bool) -> Option<i64> {
    let is_zero = |fraction: &str| {
        !(is_quoted && fraction.len() == 3) && fraction.bytes().all(|digit| digit == b'0')
    };
    text.split_once('.')
        .filter(|(_, fraction)| is_zero(fraction))
        .map_or(text, |(whole, _)| whole)
        .parse()
        .ok()
}

/// A string's contents, or a number or a boolean as it is written. An array or an object is `None`.
fn scalar(raw: &str) -> Result<Option<String>, &'static str> {
    match raw.as_bytes().first() {
        Some(b'"') => serde_json::from_str(raw).map(Some).map_err(|_| VALID_UNICODE),
        Some(b'[' | b'{') | None => Ok(None),
        Some(_) => Ok(Some(raw.to_owned())),
    }
}

fn refuse(field: &str, raw: &str, expected: impl fmt::Display) -> String {
    let mut shown: String = raw.chars().take(SHOWN_VALUE_CHARS).collect();
    if shown.len() < raw.len() {
        shown.push_str("...");
    }
    format!(
        "field {field:?} has the value {shown}, but must be {expected}; correct it, and load again"
    )
}

struct Fields;

impl<'de> Visitor<'de> for Fields {
    type Value = Object<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Object)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn year(json: &str) -> Result<Vec<Value>, String> {
        let line = format!(r#"{{"year": {json}}}"#);
        let object = Object::parse(&line)?;
        Ok(object
            .values(&"year:i64".parse().unwrap())?
            .into_iter()
            .map(|(_, value)| value)
            .collect())
    }

    #[test]
    fn a_whole_number_is_read_however_it_is_written() {
        for json in ["2001", "2001.0", r#""2001""#, r#"" 2001 ""#, r#""+2001""#, "[2001, null]"] {
            assert_eq!(year(json).unwrap(), [Value::I64(2001)], "{json}");
        }
        assert_eq!(year("9007199254740993").unwrap(), [Value::I64(9_007_199_254_740_993)]);
        assert_eq!(year("null").unwrap(), []);
    }

    #[test]
    fn a_value_that_is_no_whole_number_is_refused_with_its_field_and_value() {
        let bad = [
            "1.5",
            "true",
            r#""soon""#,
            r#""""#,
            r#""1,000""#,
            r#""2.000""#,
            "9223372036854775808",
            "{}",
        ];
        for json in bad {
            let error = year(json).unwrap_err();
            assert!(error.contains(r#""year""#), "{error}");
            assert!(error.contains(json), "{error}");
        }
    }

    #[test]
    fn an_id_is_a_string_or_a_number_as_written() {
        let id = |json: &str| Object::parse(json).unwrap().id();
        assert_eq!(
            id(r#"{"id": 12345678901234567890123}"#).unwrap().unwrap(),
            "12345678901234567890123"
        );
        assert_eq!(id(r#"{"id": "true"}"#).unwrap().unwrap(), "true");
        assert_eq!(id(r#"{"id": null}"#).unwrap(), None);
        for bad in [r#"{"id": ""}"#, r#"{"id": true}"#, r#"{"id": [1]}"#] {
            assert!(id(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_line_must_be_one_object_without_repeated_fields() {
        for bad in ["[1]", "{} {}", r#"{"a": 1,}"#, r#"{"a": 1, "a": 2}"#, r#"{"a": "#] {
            assert!(Object::parse(bad).is_err(), "{bad}");
        }
    }
}
