//! A description as data. Its serde form is the format that `spec/description.md` gives.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::wire::Versions;

/// The format that this release writes, and the newest that it reads.
pub(super) const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Document {
    pub format: u32,
    /// The oldest and the newest.
    pub transport_versions: [u32; 2],
    pub app_versions: [u32; 2],
    pub actions: BTreeMap<String, Action>,
    pub types: Types,
}

pub(crate) type Types = BTreeMap<String, Definition>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Action {
    pub request: Type,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller_chunk: Option<Type>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handler_chunk: Option<Type>,
    pub reply: Type,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub prefix: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Type {
    Unit,
    Bool,
    U8,
    U16,
    U32,
    U64,
    U128,
    I8,
    I16,
    I32,
    I64,
    I128,
    F32,
    F64,
    String,
    Bytes,
    Json,
    Protobuf,
    Document,
    Raw,
    Fixed(usize),
    Array(Box<Type>, usize),
    Option(Box<Type>),
    List(Box<Type>),
    Set(Box<Type>),
    Map(Box<Type>, Box<Type>),
    Packed(Box<Type>),
    Nested(Box<Type>),
    Tuple(Vec<Type>),
    Fields(Vec<Field>),
    /// One of the document's [`Types`].
    Named(String),
    Opaque(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", try_from = "StoredDefinition")]
pub(crate) enum Definition {
    Struct(Vec<Field>),
    Enum(Vec<Variant>),
}

/// Read as a struct, so that a later release can put other keys beside these.
#[derive(Deserialize)]
struct StoredDefinition {
    r#struct: Option<Vec<Field>>,
    r#enum: Option<Vec<Variant>>,
}

impl TryFrom<StoredDefinition> for Definition {
    type Error = &'static str;

    fn try_from(stored: StoredDefinition) -> Result<Self, Self::Error> {
        let definition = stored.r#struct.map(Self::Struct).xor(stored.r#enum.map(Self::Enum));
        definition.ok_or("a type must be either a struct or an enum")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Field {
    /// Its position, in a tuple struct.
    pub name: String,
    #[serde(rename = "type")]
    pub value: Type,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Threshold>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Threshold>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignorable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Variant {
    pub name: String,
    pub number: u32,
    #[serde(rename = "type")]
    pub value: Type,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Threshold>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Threshold>,
}

/// The versions at which a field or a variant exists.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Life {
    pub since: Option<Threshold>,
    pub until: Option<Threshold>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Threshold {
    Transport(u32),
    Application(u32),
}

/// Two versions as numbers, since a description may name ones that this release does not speak.
#[derive(Clone, Copy, Debug)]
pub(crate) struct At {
    pub transport: u32,
    pub application: u32,
}

impl From<Versions> for At {
    fn from(versions: Versions) -> Self {
        Self { transport: versions.transport().get(), application: versions.application().get() }
    }
}

impl Life {
    pub(crate) fn covers(self, at: At) -> bool {
        let is_reached = |threshold| match threshold {
            Threshold::Transport(version) => at.transport >= version,
            Threshold::Application(version) => at.application >= version,
        };
        self.since.is_none_or(is_reached) && !self.until.is_some_and(is_reached)
    }
}

impl Variant {
    pub(crate) fn life(&self) -> Life {
        Life { since: self.since, until: self.until }
    }
}

impl Field {
    pub(crate) fn life(&self) -> Life {
        Life { since: self.since, until: self.until }
    }

    pub(crate) fn is_positional(&self) -> bool {
        self.name.starts_with(|first: char| first.is_ascii_digit())
    }
}

impl Type {
    /// What is left without the tuple structs of one field around it, which change no form.
    #[cfg(feature = "inspect")]
    pub(crate) fn unwrapped<'a>(&'a self, types: &'a Types) -> &'a Self {
        // A peer's description may wrap without an end.
        const MOST_WRAPPERS: usize = 16;
        let inner = |outer: &&'a Self| match outer {
            Self::Named(name) => match &types[name] {
                Definition::Struct(fields) if fields.len() == 1 && fields[0].is_positional() => {
                    Some(&fields[0].value)
                }
                _ => None,
            },
            _ => None,
        };
        std::iter::successors(Some(self), inner).take(MOST_WRAPPERS).last().unwrap_or(self)
    }

    /// Whether null is one of its values in JSON, so that an option of it needs another form.
    #[cfg(feature = "inspect")]
    pub(crate) fn can_be_null(&self, types: &Types) -> bool {
        matches!(self.unwrapped(types), Self::Unit | Self::Option(_) | Self::Document)
    }
}

impl Action {
    /// Its messages with their roles, in the order in which they are sent.
    pub(super) fn messages(&self) -> impl Iterator<Item = (&'static str, &Type)> {
        let all = [
            ("request", Some(&self.request)),
            ("caller's chunk", self.caller_chunk.as_ref()),
            ("handler's chunk", self.handler_chunk.as_ref()),
            ("reply", Some(&self.reply)),
        ];
        all.into_iter().filter_map(|(role, message)| Some((role, message?)))
    }

    pub(super) fn kind(&self) -> &'static str {
        match (&self.caller_chunk, &self.handler_chunk) {
            (None, None) => "call",
            (None, Some(_)) => "stream",
            (Some(_), None) => "upload",
            (Some(_), Some(_)) => "duplex stream",
        }
    }
}

impl Document {
    /// The first name that it uses without defining it.
    pub(super) fn undefined_name(&self) -> Option<&str> {
        self.all_types().into_iter().find_map(|used| match used {
            Type::Named(name) if !self.types.contains_key(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// Every version at which anything comes or goes.
    pub(super) fn thresholds(&self) -> Vec<Threshold> {
        let mut lives = Vec::new();
        for definition in self.types.values() {
            match definition {
                Definition::Struct(fields) => lives.extend(fields.iter().map(Field::life)),
                Definition::Enum(variants) => lives.extend(variants.iter().map(Variant::life)),
            }
        }
        for used in self.all_types() {
            if let Type::Fields(fields) = used {
                lives.extend(fields.iter().map(Field::life));
            }
        }
        lives.into_iter().flat_map(|life| [life.since, life.until]).flatten().collect()
    }

    /// Each place where a type is used, those within others included.
    fn all_types(&self) -> Vec<&Type> {
        let messages = self.actions.values().flat_map(Action::messages);
        let mut found = Vec::from_iter(messages.map(|(_, message)| message));
        for definition in self.types.values() {
            match definition {
                Definition::Struct(fields) => found.extend(fields.iter().map(|field| &field.value)),
                Definition::Enum(variants) => found.extend(variants.iter().map(|each| &each.value)),
            }
        }
        let mut next = 0;
        while let Some(&outer) = found.get(next) {
            match outer {
                Type::Array(inner, _)
                | Type::Option(inner)
                | Type::List(inner)
                | Type::Set(inner)
                | Type::Packed(inner)
                | Type::Nested(inner) => found.push(inner),
                Type::Map(key, value) => found.extend([&**key, value]),
                Type::Tuple(items) => found.extend(items),
                Type::Fields(fields) => found.extend(fields.iter().map(|field| &field.value)),
                _ => {}
            }
            next += 1;
        }
        found
    }
}
