//! The messages of a described action, for a tool that does not have their Rust types.

use serde_json::Value;

use super::MAX_DEPTH;
use super::from_json::Place;
use super::to_json::{Renderer, Style};
use crate::breaker::{Admission, Breaker, Charged};
use crate::schema::model::{Type, Types};
use crate::schema::{self, Description, SchemaError};
use crate::wire::{DecodeError, Raw, Reader, Versions, Writer};

/// The messages of one action of a [`Description`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DescribedAction<'a> {
    /// What a call begins with.
    pub request: DescribedMessage<'a>,
    /// Present if the caller sends chunks.
    pub caller_chunk: Option<DescribedMessage<'a>>,
    /// Present if the handler does.
    pub handler_chunk: Option<DescribedMessage<'a>>,
    /// What a call ends with.
    pub reply: DescribedMessage<'a>,
}

impl<'a> DescribedAction<'a> {
    /// The action that answers to `name`, by itself or by a prefix.
    pub fn find(description: &'a Description, name: &str) -> Option<Self> {
        let action = schema::find(&description.0, name)?;
        let message = |of| DescribedMessage { types: &description.0.types, of };
        Some(Self {
            request: message(&action.request),
            caller_chunk: action.caller_chunk.as_ref().map(message),
            handler_chunk: action.handler_chunk.as_ref().map(message),
            reply: message(&action.reply),
        })
    }
}

/// Turns one type of message into JSON and back. `spec/description.md` gives each type's JSON.
#[derive(Clone, Copy, Debug)]
pub struct DescribedMessage<'a> {
    types: &'a Types,
    of: &'a Type,
}

impl DescribedMessage<'_> {
    /// Whether it is `()`, which says nothing.
    pub fn is_unit(self) -> bool {
        *self.of == Type::Unit
    }

    /// The message that `json` stands for.
    ///
    /// # Errors
    /// If the JSON does not fit, with the name of the field.
    pub fn encode(self, json: &Value, versions: Versions) -> Result<Raw, SchemaError> {
        let mut writer = Writer::new(versions);
        Place::root(self.types).write(self.of, json, &mut writer)?;
        Ok(Raw(writer.finish().into_bytes()))
    }

    /// A message as JSON, which is charged to `budget`.
    ///
    /// # Errors
    /// If the bytes are no such message, or the budget has no room.
    pub fn decode(
        self,
        message: &Raw,
        versions: Versions,
        budget: &Breaker,
    ) -> Result<Charged<Value>, DecodeError> {
        let renderer = Renderer { types: self.types, style: Style::Full };
        Reader::new(&message.0, versions, Some(budget))
            .received(MAX_DEPTH, Admission::Ordinary, message.0.len())
            .finish_with(|reader| renderer.value(self.of, reader))
    }
}
