//! Reads a built-in message by its schema alone, into JSON.

use std::fmt::Write;

use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::util::saturating_usize;
use crate::wire::schema::Schema;
use crate::wire::{Decode, DecodeError, Reader, Versions};

const BRIEF_ITEMS: usize = 3;
const BRIEF_BYTES: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// For people: lists and bytes are cut short, and bytes are escaped text.
    Brief,
    /// For the vectors: everything, with bytes in hex.
    #[cfg_attr(not(feature = "unstable-internals"), expect(dead_code))]
    Full,
}

pub fn whole(
    schema: &Schema,
    bytes: &Bytes,
    versions: Versions,
    style: Style,
) -> Result<Value, DecodeError> {
    let mut reader = Reader::new(bytes, versions, None);
    let value = render(schema, &mut reader, style)?;
    reader.expect_end()?;
    Ok(value)
}

pub(crate) fn render(
    schema: &Schema,
    reader: &mut Reader<'_>,
    style: Style,
) -> Result<Value, DecodeError> {
    let versions = reader.versions();
    Ok(match schema {
        Schema::Named("unit") => Value::Null,
        Schema::Named("bool") => bool::decode(reader)?.into(),
        Schema::Named("u32") => u32::decode(reader)?.into(),
        Schema::Named("u64") => u64::decode(reader)?.into(),
        Schema::Named("f32") => f32::decode(reader)?.into(),
        Schema::Named("string") => reader.text()?.into(),
        Schema::Named("bytes" | "nested") => show(reader.slice()?, style),
        Schema::Named("document") => match reader.varint()?.checked_sub(1) {
            Some(length) => show(reader.take(saturating_usize(length))?, style),
            None => Value::Null,
        },
        Schema::Named(other) => {
            return Err(DecodeError::invalid(format!("{other} is not built in")));
        }
        Schema::FixedBytes(length) => hex(reader.take(*length)?),
        Schema::Option(inner) if bool::decode(reader)? => render(inner, reader, style)?,
        Schema::Option(_) => Value::Null,
        Schema::Pair(both) => {
            json!([render(&both[0], reader, style)?, render(&both[1], reader, style)?])
        }
        Schema::List(item) => list(item, reader.count()?, reader, style)?,
        Schema::Packed(item) => {
            let count = reader.count()?;
            reader.delimited(|reader| list(item, count, reader, style))?
        }
        Schema::Struct(_, fields) => {
            let mut object = Map::new();
            for field in fields().into_iter().filter(|field| field.exists_at(versions)) {
                let value =
                    field.schema.map_or(Ok(Value::Null), |schema| render(&schema, reader, style));
                object.insert(field.name.to_owned(), value?);
            }
            object.into()
        }
        Schema::Enum(name, variants) => {
            let tag = u32::decode(reader)?;
            let variant = variants()
                .into_iter()
                .find(|known| known.tag == Some(tag) && known.exists_at(versions));
            let variant = variant.ok_or_else(|| DecodeError::unknown_variant(tag, name))?;
            let value =
                variant.schema.map_or(Ok(Value::Null), |schema| render(&schema, reader, style))?;
            json!({ variant.name: value })
        }
    })
}

fn list(
    item: &Schema,
    count: usize,
    reader: &mut Reader<'_>,
    style: Style,
) -> Result<Value, DecodeError> {
    let shown = if style == Style::Brief { BRIEF_ITEMS } else { count };
    let mut items = Vec::new();
    for index in 0..count {
        let value = render(item, reader, style)?;
        items.extend((index < shown).then_some(value));
    }
    items.extend((count > shown).then(|| format!("... {count} in all").into()));
    Ok(items.into())
}

fn show(bytes: &[u8], style: Style) -> Value {
    match (style, bytes.get(..BRIEF_BYTES)) {
        (Style::Full, _) => hex(bytes),
        (Style::Brief, Some(start)) => {
            format!("{}... {} bytes", start.escape_ascii(), bytes.len()).into()
        }
        (Style::Brief, None) => bytes.escape_ascii().to_string().into(),
    }
}

fn hex(bytes: &[u8]) -> Value {
    let mut text = String::new();
    bytes.iter().for_each(|byte| write!(text, "{byte:02x}").unwrap_or_default());
    text.into()
}
