//! Reads a message by its description alone, into JSON.

use serde_json::{Map, Number, Value};

use crate::schema::model::{Definition, Field, Type, Types};
use crate::util::saturating_usize;
use crate::wire::{Decode, DecodeError, Reader};

const BRIEF_ITEMS: usize = 3;
const BRIEF_BYTES: usize = 40;

/// What a value takes at most beside its text: its place in an object that has just grown.
const VALUE_BYTES: usize = 3 * size_of::<Value>();

/// The most that a byte of JSON text becomes when it is parsed: two brackets make a list with
/// room for four values.
const PARSED_BYTES: usize = 3 * size_of::<Value>();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// For people: lists and bytes are cut short, and bytes are escaped text.
    Brief,
    /// Everything, with bytes in hex.
    Full,
}

#[derive(Clone, Copy)]
pub(crate) struct Renderer<'a> {
    pub types: &'a Types,
    pub style: Style,
}

impl Renderer<'_> {
    /// Reads a value that must be all that is left.
    pub(crate) fn whole(self, of: &Type, reader: &mut Reader<'_>) -> Result<Value, DecodeError> {
        let value = self.value(of, reader)?;
        reader.expect_end()?;
        Ok(value)
    }

    /// A description may be a peer's, with types that contain themselves or make many values of no
    /// bytes. So each value is charged, and goes one level deeper.
    pub(crate) fn value(self, of: &Type, reader: &mut Reader<'_>) -> Result<Value, DecodeError> {
        reader.charge(VALUE_BYTES)?;
        reader.descend(|reader| match of {
            Type::Option(value) if bool::decode(reader)? => match value.can_be_null(self.types) {
                true => Ok(Value::Array(vec![self.value(value, reader)?])),
                false => self.value(value, reader),
            },
            Type::Option(_) => Ok(Value::Null),
            Type::Array(item, count) => self.list(*count, reader, |it| self.value(item, it)),
            Type::List(item) | Type::Set(item) => {
                self.list(reader.count()?, reader, |reader| self.value(item, reader))
            }
            Type::Map(key, value) => self.map(key, value, reader),
            Type::Packed(item) => {
                let count = reader.count()?;
                reader.delimited(|reader| self.list(count, reader, |it| self.value(item, it)))
            }
            Type::Nested(value) => reader.delimited(|reader| self.value(value, reader)),
            Type::Tuple(items) => items.iter().map(|item| self.value(item, reader)).collect(),
            Type::Fields(fields) => self.fields(fields, reader),
            Type::Named(name) => self.named(name, reader),
            plain => self.plain(plain, reader),
        })
    }

    fn plain(self, of: &Type, reader: &mut Reader<'_>) -> Result<Value, DecodeError> {
        Ok(match of {
            Type::Unit => Value::Null,
            Type::Bool => bool::decode(reader)?.into(),
            Type::U8 => u8::decode(reader)?.into(),
            Type::U16 => u16::decode(reader)?.into(),
            Type::U32 => u32::decode(reader)?.into(),
            Type::U64 => u64::decode(reader)?.into(),
            Type::I8 => i8::decode(reader)?.into(),
            Type::I16 => i16::decode(reader)?.into(),
            Type::I32 => i32::decode(reader)?.into(),
            Type::I64 => i64::decode(reader)?.into(),
            Type::U128 => u128::decode(reader)?.to_string().into(),
            Type::I128 => i128::decode(reader)?.to_string().into(),
            Type::F32 => float(format!("{:?}", f32::decode(reader)?)),
            Type::F64 => float(format!("{:?}", f64::decode(reader)?)),
            Type::String => String::decode(reader)?.into(),
            Type::Json => {
                let text = reader.text()?;
                reader.charge(text.len().saturating_mul(PARSED_BYTES))?;
                serde_json::from_str(text)
                    .map_err(|error| DecodeError::invalid(error.to_string()))?
            }
            Type::Bytes | Type::Protobuf => self.bytes(reader.slice()?, reader)?,
            Type::Raw => self.bytes(&reader.take_rest(), reader)?,
            Type::Fixed(length) => {
                Self { style: Style::Full, ..self }.bytes(reader.take(*length)?, reader)?
            }
            Type::Document => match reader.varint()?.checked_sub(1) {
                Some(length) => self.bytes(reader.take(saturating_usize(length))?, reader)?,
                None => Value::Null,
            },
            opaque => return Err(DecodeError::invalid(super::undescribed(opaque))),
        })
    }

    fn named(self, name: &str, reader: &mut Reader<'_>) -> Result<Value, DecodeError> {
        let variants = match &self.types[name] {
            Definition::Struct(fields) => return self.fields(fields, reader),
            Definition::Enum(variants) => variants,
        };
        // Looking at a member is charged as a byte, so that the budget bounds the work too.
        reader.charge(variants.len())?;
        let (number, at) = (u32::decode(reader)?, reader.versions().into());
        let Some(variant) = variants.iter().find(|it| it.number == number && it.life().covers(at))
        else {
            return Err(DecodeError::unknown_variant(number, name));
        };
        reader.charge(variant.name.len() + VALUE_BYTES)?;
        Ok(Value::from_iter([(&variant.name, self.value(&variant.value, reader)?)]))
    }

    fn fields(self, fields: &[Field], reader: &mut Reader<'_>) -> Result<Value, DecodeError> {
        reader.charge(fields.len())?;
        let at = reader.versions().into();
        let mut present = fields.iter().filter(|field| field.life().covers(at));
        match fields {
            [only] if only.is_positional() => {
                present.next().map_or(Ok(Value::Null), |only| self.value(&only.value, reader))
            }
            [first, ..] if first.is_positional() => {
                present.map(|field| self.value(&field.value, reader)).collect()
            }
            _ => {
                let entry = |field: &Field| {
                    reader.charge(field.name.len())?;
                    Ok((field.name.clone(), self.value(&field.value, reader)?))
                };
                present.map(entry).collect::<Result<Map<_, _>, _>>().map(Value::Object)
            }
        }
    }

    /// An object if the keys are text, and else a list of pairs.
    fn map(self, key: &Type, value: &Type, reader: &mut Reader<'_>) -> Result<Value, DecodeError> {
        let count = reader.count()?;
        if *key.unwrapped(self.types) == Type::String {
            let entry = |_| Ok((String::decode(reader)?, self.value(value, reader)?));
            return (0..count).map(entry).collect::<Result<Map<_, _>, _>>().map(Value::Object);
        }
        self.list(count, reader, |it| {
            Ok(Value::Array(vec![self.value(key, it)?, self.value(value, it)?]))
        })
    }

    fn list(
        self,
        count: usize,
        reader: &mut Reader<'_>,
        item: impl Fn(&mut Reader<'_>) -> Result<Value, DecodeError>,
    ) -> Result<Value, DecodeError> {
        let shown = if self.style == Style::Brief { BRIEF_ITEMS } else { count };
        let mut items = Vec::new();
        for index in 0..count {
            let value = item(reader)?;
            items.extend((index < shown).then_some(value));
        }
        items.extend((count > shown).then(|| format!("... {count} in all").into()));
        Ok(items.into())
    }

    fn bytes(self, bytes: &[u8], reader: &mut Reader<'_>) -> Result<Value, DecodeError> {
        reader.charge(2 * bytes.len())?;
        Ok(Value::String(match (self.style, bytes.get(..BRIEF_BYTES)) {
            (Style::Full, _) => hex::encode(bytes),
            (Style::Brief, Some(start)) => {
                format!("{}... {} bytes", start.escape_ascii(), bytes.len())
            }
            (Style::Brief, None) => bytes.escape_ascii().to_string(),
        }))
    }
}

/// From its shortest text, so that an `f32` gains no digits. One that JSON lacks stays text.
fn float(text: String) -> Value {
    text.parse().ok().and_then(Number::from_f64).map_or(Value::String(text), Value::Number)
}
