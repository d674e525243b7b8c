//! From what declarations say of themselves to the data of a description.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

use super::model::{Action, Definition, Field, Threshold, Type, Types, Variant};
use crate::wire::schema::{self, Member, Schema, Signature};

/// Gives each struct and enum that it meets a name and a definition.
#[derive(Default)]
pub(crate) struct Gatherer {
    /// By their Rust names, and where they are declared.
    names: BTreeMap<(&'static str, &'static str), String>,
    taken: BTreeSet<String>,
    pub types: Types,
}

impl Gatherer {
    pub(crate) fn action(&mut self, signature: Signature, is_prefix: bool) -> Action {
        let mut describe = |schema: fn() -> Schema| self.describe(&schema());
        Action {
            request: describe(signature.request),
            caller_chunk: signature.caller_chunk.map(&mut describe),
            handler_chunk: signature.handler_chunk.map(&mut describe),
            reply: describe(signature.reply),
            prefix: is_prefix,
        }
    }

    pub(crate) fn describe(&mut self, schema: &Schema) -> Type {
        let mut boxed = |inner| Box::new(self.describe(inner));
        match schema {
            Schema::Named("usize") => Type::U64,
            Schema::Named(name) => Type::deserialize(StrDeserializer::<Error>::new(name))
                .unwrap_or_else(|_| Type::Opaque(without_paths(name))),
            Schema::Opaque(name) => Type::Opaque(without_paths(name)),
            Schema::Array(item, length) if is_byte(item) => Type::Fixed(*length),
            Schema::Array(item, length) => Type::Array(boxed(item), *length),
            Schema::Option(value) => Type::Option(boxed(value)),
            Schema::List(item) if is_byte(item) => Type::Bytes,
            Schema::List(item) => Type::List(boxed(item)),
            Schema::Set(item) => Type::Set(boxed(item)),
            Schema::Map(entry) => Type::Map(boxed(&entry[0]), boxed(&entry[1])),
            Schema::Packed(item) => Type::Packed(boxed(item)),
            Schema::Nested(value) => Type::Nested(boxed(value)),
            Schema::Tuple(items) => Type::Tuple(items.iter().map(|item| *boxed(item)).collect()),
            Schema::Fields(fields) => Type::Fields(self.fields(fields)),
            Schema::Struct(name, fields, place) => {
                self.define((name, place), |this| Definition::Struct(this.fields(&fields())))
            }
            Schema::Enum(name, variants, place) => {
                self.define((name, place), |this| Definition::Enum(this.variants(&variants())))
            }
        }
    }

    fn define(
        &mut self,
        key @ (rust_name, _): (&'static str, &'static str),
        definition: impl FnOnce(&mut Self) -> Definition,
    ) -> Type {
        if let Some(name) = self.names.get(&key) {
            return Type::Named(name.clone());
        }
        let short = without_paths(rust_name);
        let (mut name, mut namesakes) = (short.clone(), 1);
        while !self.taken.insert(name.clone()) {
            namesakes += 1;
            name = format!("{short}#{namesakes}");
        }
        // The name comes first, because the type may contain itself.
        self.names.insert(key, name.clone());
        let definition = definition(self);
        self.types.insert(name.clone(), definition);
        Type::Named(name)
    }

    fn fields(&mut self, members: &[Member]) -> Vec<Field> {
        let field = |member: &Member| Field {
            name: member.name.to_owned(),
            value: self.value_of(member),
            since: member.since.map(threshold),
            until: member.until.map(threshold),
            ignorable: member.ignorable,
        };
        members.iter().map(field).collect()
    }

    fn variants(&mut self, members: &[Member]) -> Vec<Variant> {
        let variant = |member: &Member| Variant {
            name: member.name.to_owned(),
            number: member.tag.unwrap_or_default(),
            value: self.value_of(member),
            since: member.since.map(threshold),
            until: member.until.map(threshold),
        };
        members.iter().map(variant).collect()
    }

    fn value_of(&mut self, member: &Member) -> Type {
        member.schema.as_ref().map_or(Type::Unit, |schema| self.describe(schema))
    }
}

fn is_byte(schema: &Schema) -> bool {
    matches!(schema, Schema::Named("u8"))
}

fn threshold(declared: schema::Threshold) -> Threshold {
    match declared {
        schema::Threshold::Transport(version) => Threshold::Transport(version.get()),
        schema::Threshold::Application(version) => Threshold::Application(version.get()),
    }
}

/// Makes `Page<Hit>` of `engine::Page<engine::hits::Hit>`, so that moving a type changes nothing.
fn without_paths(rust_name: &str) -> String {
    let paths = rust_name.split_inclusive(['<', '(', '[', '&', ' ']);
    paths.map(|path| path.rsplit("::").next().unwrap_or(path)).collect()
}
