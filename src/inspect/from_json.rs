//! Writes a message from JSON, by its description alone.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::str::FromStr;

use serde_json::Value;

use super::MAX_DEPTH;
use crate::schema::SchemaError;
use crate::schema::model::{Definition, Field, Type, Types};
use crate::wire::{Encode, Writer};

/// How much of a value that does not fit is quoted.
const QUOTED_CHARS: usize = 40;

/// Where in the JSON a value stands.
#[derive(Clone)]
pub(super) struct Place<'a> {
    types: &'a Types,
    path: String,
    depth: usize,
}

type Written = Result<(), SchemaError>;

impl<'a> Place<'a> {
    pub(super) fn root(types: &'a Types) -> Self {
        Self { types, path: String::new(), depth: 0 }
    }

    pub(super) fn write(&self, of: &Type, json: &Value, writer: &mut Writer) -> Written {
        if self.depth == MAX_DEPTH {
            return Err(self.error("nests too deeply"));
        }
        let this = Self { depth: self.depth + 1, ..self.clone() };
        match of {
            Type::Option(_) if json.is_null() => this.put(false, writer),
            Type::Option(value) => {
                let is_in_list = value.can_be_null(self.types);
                let json = if is_in_list { &this.items(json, Some(1))?[0] } else { json };
                this.put(true, writer).and_then(|()| this.write(value, json, writer))
            }
            Type::Array(item, count) => {
                let items = this.items(json, Some(*count))?;
                this.write_each(items.iter().map(|json| (&**item, json)), writer)
            }
            Type::Tuple(types) => {
                this.write_each(types.iter().zip(this.items(json, Some(types.len()))?), writer)
            }
            Type::List(item) => {
                let items = this.items(json, None)?;
                this.put(items.len(), writer)?;
                this.write_each(items.iter().map(|json| (&**item, json)), writer)
            }
            Type::Set(item) => {
                let entries = this.items(json, None)?.iter().map(|key| (key.clone(), &Value::Null));
                this.write_sorted((item, &Type::Unit), entries.collect(), writer)
            }
            Type::Map(key, value) => this.write_sorted((key, value), this.entries(json)?, writer),
            Type::Packed(item) => {
                let items = this.items(json, None)?;
                this.put(items.len(), writer)?;
                let typed = items.iter().map(|json| (&**item, json));
                delimited(writer, |inner| this.write_each(typed, inner))
            }
            Type::Nested(value) => delimited(writer, |inner| this.write(value, json, inner)),
            Type::Fields(fields) => this.write_fields(fields, json, writer),
            Type::Named(name) => this.write_named(name, json, writer),
            plain => this.write_plain(plain, json, writer),
        }
    }

    fn write_plain(&self, of: &Type, json: &Value, writer: &mut Writer) -> Written {
        match (of, json) {
            (Type::Unit, Value::Null) => Ok(()),
            (Type::Bool, _) => {
                self.put(parse::<bool>(json).ok_or_else(|| self.mismatch("a bool", json))?, writer)
            }
            (Type::U8, _) => self.put(self.number::<u8>(of, json)?, writer),
            (Type::U16, _) => self.put(self.number::<u16>(of, json)?, writer),
            (Type::U32, _) => self.put(self.number::<u32>(of, json)?, writer),
            (Type::U64, _) => self.put(self.number::<u64>(of, json)?, writer),
            (Type::U128, _) => self.put(self.number::<u128>(of, json)?, writer),
            (Type::I8, _) => self.put(self.number::<i8>(of, json)?, writer),
            (Type::I16, _) => self.put(self.number::<i16>(of, json)?, writer),
            (Type::I32, _) => self.put(self.number::<i32>(of, json)?, writer),
            (Type::I64, _) => self.put(self.number::<i64>(of, json)?, writer),
            (Type::I128, _) => self.put(self.number::<i128>(of, json)?, writer),
            (Type::F32, _)
                if parse(json).is_some_and(f32::is_infinite)
                    && parse(json).is_some_and(f64::is_finite) =>
            {
                Err(self.mismatch("a number that fits f32", json))
            }
            (Type::F32, _) => self.put(self.number::<f32>(of, json)?, writer),
            (Type::F64, _) => self.put(self.number::<f64>(of, json)?, writer),
            (Type::String, Value::String(text)) => self.put(text, writer),
            (Type::Json, _) => self.put(json.to_string(), writer),
            (Type::Bytes | Type::Protobuf, _) => self.put(self.hex(json)?, writer),
            (Type::Raw, _) => self.hex(json).map(|bytes| writer.put_slice(&bytes)),
            (Type::Fixed(length), _) => match self.hex(json)? {
                bytes if bytes.len() == *length => self.put(crate::wire::Raw(bytes.into()), writer),
                _ => Err(self.mismatch(format_args!("{length} bytes in hex"), json)),
            },
            (Type::Document, Value::Null) => self.put(0_u32, writer),
            (Type::Document, _) => {
                let bytes = self.hex(json)?;
                self.put((bytes.len() + 1, crate::wire::Raw(bytes.into())), writer)
            }
            (Type::Opaque(_), _) => Err(self.error(super::undescribed(of))),
            (Type::Unit, _) => Err(self.mismatch("null", json)),
            _ => Err(self.mismatch(format_args!("a {of}"), json)),
        }
    }

    fn write_named(&self, name: &str, json: &Value, writer: &mut Writer) -> Written {
        let at = writer.versions().into();
        let variants = match &self.types[name] {
            Definition::Struct(fields) => return self.write_fields(fields, json, writer),
            Definition::Enum(variants) => variants.iter().filter(|it| it.life().covers(at)),
        };
        let given = match json {
            Value::String(name) => Some((name, &Value::Null)),
            Value::Object(object) if object.len() == 1 => object.iter().next(),
            _ => None,
        };
        let known = given.and_then(|(name, value)| {
            Some((variants.clone().find(|variant| variant.name == *name)?, value))
        });
        let Some((variant, value)) = known else {
            let names = Vec::from_iter(variants.map(|variant| variant.name.as_str())).join(", ");
            return Err(
                self.mismatch(format_args!("{{\"VARIANT\": value}}, for one of {names}"), json)
            );
        };
        self.put(variant.number, writer)?;
        self.field(&variant.name).write(&variant.value, value, writer)
    }

    fn write_fields(&self, fields: &[Field], json: &Value, writer: &mut Writer) -> Written {
        let at = writer.versions().into();
        let present = Vec::from_iter(fields.iter().filter(|field| field.life().covers(at)));
        match (fields, json) {
            ([only], _) if only.is_positional() => {
                self.write(present.first().map_or(&Type::Unit, |only| &only.value), json, writer)
            }
            ([first, ..], _) if first.is_positional() => {
                let items = self.items(json, Some(present.len()))?;
                self.write_each(present.iter().map(|field| &field.value).zip(items), writer)
            }
            (_, Value::Null | Value::Object(_)) => {
                let given = json.as_object().into_iter().flat_map(|object| object.keys());
                given.into_iter().try_for_each(|name| self.check_name(name, fields, writer))?;
                present.iter().try_for_each(|Field { name, value, .. }| match json.get(name) {
                    None if !matches!(value, Type::Option(_) | Type::Unit) => {
                        Err(self.field(name).error(format_args!("is missing; give it a {value}")))
                    }
                    given => self.field(name).write(value, given.unwrap_or(&Value::Null), writer),
                })
            }
            _ => Err(self.mismatch("an object", json)),
        }
    }

    fn check_name(&self, name: &str, fields: &[Field], writer: &Writer) -> Written {
        let versions = writer.versions();
        match fields.iter().find(|field| field.name == name) {
            Some(field) if field.ignorable || field.life().covers(versions.into()) => Ok(()),
            Some(_) => {
                Err(self.field(name).error(format_args!("does not exist at {versions}; remove it")))
            }
            None => {
                let names = Vec::from_iter(fields.iter().map(|it| it.name.as_str())).join(", ");
                Err(self.field(name).error(format_args!("is unknown; the fields are: {names}")))
            }
        }
    }

    fn write_each<'b>(
        &self,
        items: impl Iterator<Item = (&'b Type, &'b Value)>,
        writer: &mut Writer,
    ) -> Written {
        items
            .enumerate()
            .try_for_each(|(index, (of, json))| self.item(index).write(of, json, writer))
    }

    /// The keys of a map or a set must ascend, and JSON has no order.
    fn write_sorted(
        &self,
        (key_type, value_type): (&Type, &Type),
        mut entries: Vec<(Value, &Value)>,
        writer: &mut Writer,
    ) -> Written {
        let sorted_as = key_type.unwrapped(self.types);
        entries.sort_by(|(one, _), (other, _)| compare_keys(sorted_as, one, other));
        self.put(entries.len(), writer)?;
        let mut keys = BTreeSet::new();
        entries.iter().try_for_each(|(key, value)| {
            let (place, mut encoded) = (self.item(key), Writer::new(writer.versions()));
            place.write(key_type, key, &mut encoded)?;
            let encoded = encoded.finish().into_bytes();
            writer.put_slice(&encoded);
            if !keys.insert(encoded) {
                return Err(place.error("is there twice; give it once"));
            }
            place.write(value_type, value, writer)
        })
    }

    /// From an object, or from a list of pairs.
    fn entries<'b>(&self, json: &'b Value) -> Result<Vec<(Value, &'b Value)>, SchemaError> {
        if let Value::Object(object) = json {
            return Ok(object.iter().map(|(key, value)| (key.as_str().into(), value)).collect());
        }
        let pair = |(index, pair)| {
            self.item(index).items(pair, Some(2)).map(|pair| (pair[0].clone(), &pair[1]))
        };
        self.items(json, None)?.iter().enumerate().map(pair).collect()
    }

    fn items<'b>(&self, json: &'b Value, count: Option<usize>) -> Result<&'b [Value], SchemaError> {
        match (json, count) {
            (Value::Array(items), _) if count.is_none_or(|count| count == items.len()) => Ok(items),
            (_, Some(count)) => Err(self.mismatch(format_args!("a list of {count}"), json)),
            (_, None) => Err(self.mismatch("a list", json)),
        }
    }

    fn number<T: FromStr>(&self, of: &Type, json: &Value) -> Result<T, SchemaError> {
        parse(json).ok_or_else(|| self.mismatch(format_args!("a number that fits {of}"), json))
    }

    fn hex(&self, json: &Value) -> Result<Vec<u8>, SchemaError> {
        let bytes = json.as_str().and_then(|text| hex::decode(text).ok());
        bytes.ok_or_else(|| self.mismatch("bytes, as a string in hex", json))
    }

    fn put(&self, value: impl Encode, writer: &mut Writer) -> Written {
        value.encode(writer).map_err(|error| self.error(error))
    }

    fn field(&self, name: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { path: format!("{}{dot}{name}", self.path), ..*self }
    }

    fn item(&self, key: impl Display) -> Self {
        Self { path: format!("{}[{key}]", self.path), ..*self }
    }

    fn mismatch(&self, wanted: impl Display, json: &Value) -> SchemaError {
        let found: String = json.to_string().chars().take(QUOTED_CHARS).collect();
        self.error(format_args!("must be {wanted}, not {found}"))
    }

    fn error(&self, what: impl Display) -> SchemaError {
        match self.path.as_str() {
            "" => SchemaError(format!("the message {what}")),
            path => SchemaError(format!("the field `{path}` {what}")),
        }
    }
}

fn delimited(writer: &mut Writer, write: impl FnOnce(&mut Writer) -> Written) -> Written {
    let mut inner = Writer::new(writer.versions());
    write(&mut inner)?;
    writer.put_payload(&inner.finish());
    Ok(())
}

/// A number may be given as text, as the widest must be, and as an object's keys are.
fn parse<T: FromStr>(json: &Value) -> Option<T> {
    match json {
        Value::String(text) => text.parse().ok(),
        other => other.to_string().parse().ok(),
    }
}

/// Keys of any other type stay as they were given, since only their own `Ord` knows their order.
fn compare_keys(of: &Type, one: &Value, other: &Value) -> Ordering {
    match of {
        Type::Bool => parse::<bool>(one).cmp(&parse(other)),
        Type::U8 | Type::U16 | Type::U32 | Type::U64 | Type::U128 => {
            parse::<u128>(one).cmp(&parse(other))
        }
        Type::I8 | Type::I16 | Type::I32 | Type::I64 | Type::I128 => {
            parse::<i128>(one).cmp(&parse(other))
        }
        Type::String => one.as_str().cmp(&other.as_str()),
        Type::Bytes | Type::Fixed(_) => {
            one.as_str().map(str::to_lowercase).cmp(&other.as_str().map(str::to_lowercase))
        }
        _ => Ordering::Equal,
    }
}
