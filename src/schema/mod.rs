//! A server's actions and messages as data: for tools, and to catch a change that breaks a peer.
//!
//! Fields have no tags, so a node misreads one that its peer has reordered or retyped. One line in
//! a test finds that before it ships:
//!
//! ```no_run
//! # let server = shardwire::Server::builder(shardwire::Config::default());
//! server.describe().assert_compatible("tests/released-schema.json");
//! ```

mod compatibility;
pub(crate) mod gather;
pub(crate) mod model;
mod text;

use std::path::Path;
use std::{env, fmt, fs, io};

use serde::Deserialize;

use self::model::{Action, Document, FORMAT};
use crate::util::{Escaped, prefix_covers};
use crate::wire::{Decode, DecodeError, Encode, EncodeError, Reader, Schema, Writer};

/// The variable that has [`Description::assert_compatible`] write its file.
const RECORD: &str = "SHARDWIRE_RECORD";

/// The actions of a server and their messages, with the versions of each field and variant.
///
/// [`ServerBuilder::describe`](crate::ServerBuilder::describe) makes one. `Display` gives it for
/// people, and as a message it is a string of its JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description(pub(crate) Document);

impl Description {
    /// Fails a test if this server would break a peer of the release that is recorded at `path`.
    ///
    /// Run the test with `SHARDWIRE_RECORD=1` when you release, and commit the file. That records
    /// this server, unless it breaks the one that the file has. What was added since the last
    /// recording is free to change.
    ///
    /// # Panics
    /// With every [breaking change](Description::breaking_changes), or if the file cannot be read.
    #[track_caller]
    pub fn assert_compatible(&self, path: impl AsRef<Path>) {
        let (path, is_recording) = (path.as_ref(), env::var_os(RECORD).is_some_and(|it| it == "1"));
        if let Err(reason) = self.check_file(path, is_recording) {
            panic!("{}: {reason}", path.display());
        }
    }

    /// What would go wrong between this server and a `released` one, each with its remedy.
    ///
    /// Types may be renamed, moved, or wrapped in a tuple struct. A field or a variant that is
    /// renamed counts as a change, since that looks the same as one that was replaced. Of a `Prost`
    /// or a `Json` nothing is checked but that it stays one.
    pub fn breaking_changes(&self, released: &Self) -> Vec<BreakingChange> {
        compatibility::breaking_changes(&released.0, &self.0)
    }

    /// The description as indented JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(&self.0).expect("its maps have text for keys")
    }

    /// Reads what [`Description::to_json`] wrote, in this release or an earlier one.
    ///
    /// # Errors
    /// If the text is no such description.
    pub fn from_json(text: &str) -> Result<Self, SchemaError> {
        #[derive(Deserialize)]
        struct Stamp {
            format: u32,
        }
        let text = text.trim_start_matches('\u{feff}');
        let invalid = |error| SchemaError(format!("this is not a server's description: {error}"));
        let Stamp { format } = serde_json::from_str(text).map_err(invalid)?;
        if format > FORMAT {
            let advice = format!("this release reads up to {FORMAT}; use a newer one");
            return Err(SchemaError(format!("the description has format {format}, and {advice}")));
        }
        let document: Document = serde_json::from_str(text).map_err(invalid)?;
        match document.undefined_name() {
            Some(name) => Err(SchemaError(format!("the description lacks its type {name:?}"))),
            None => Ok(Self(document)),
        }
    }

    /// The names of the actions and of the prefixes, in order.
    pub fn action_names(&self) -> impl Iterator<Item = &str> {
        self.0.actions.keys().map(String::as_str)
    }

    pub(crate) fn new(
        [transport_versions, app_versions]: [[u32; 2]; 2],
        actions: impl IntoIterator<Item = (&'static str, crate::wire::schema::Signature, bool)>,
    ) -> Self {
        // In the order of their names, so that namesakes among the types are numbered alike each time.
        let mut declared = Vec::from_iter(actions);
        declared.sort_by_key(|&(name, ..)| name);
        let mut gatherer = gather::Gatherer::default();
        let describe = |(name, signature, is_prefix): (&str, _, _)| {
            (name.to_owned(), gatherer.action(signature, is_prefix))
        };
        let actions = declared.into_iter().map(describe).collect();
        let types = gatherer.types;
        Self(Document { format: FORMAT, transport_versions, app_versions, actions, types })
    }

    fn check_file(
        &self,
        path: &Path,
        is_recording: bool,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let changes = match fs::read_to_string(path) {
            Ok(text) => self.breaking_changes(&Self::from_json(&text)?),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            Err(_) if is_recording => Vec::new(),
            Err(_) => {
                let advice = format!("run this test with {RECORD}=1 to record it, and commit it");
                return Err(format!("there is no such file; {advice}").into());
            }
        };
        if !changes.is_empty() {
            let changes = Vec::from_iter(changes.iter().map(ToString::to_string)).join("\n- ");
            return Err(format!("peers of this release would break:\n- {changes}").into());
        }
        if is_recording {
            fs::write(path, self.to_json() + "\n")?;
        }
        Ok(())
    }
}

/// The action that answers to `name`: its own, or that of the longest prefix.
pub(crate) fn find<'a>(document: &'a Document, name: &str) -> Option<&'a Action> {
    let covers = |(prefix, action): &(&String, &Action)| {
        action.prefix && prefix_covers(prefix, name.as_bytes())
    };
    let by_prefix = || document.actions.iter().rfind(covers).map(|(_, action)| action);
    document.actions.get(name).or_else(by_prefix)
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Encode for Description {
    fn encode(&self, writer: &mut Writer) -> Result<(), EncodeError> {
        serde_json::to_string(&self.0).expect("its maps have text for keys").encode(writer)
    }
}

impl Decode for Description {
    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        // The most that a byte of text becomes: `"u8",` makes a type, in a list that may be half empty.
        const GROWTH: usize = 2 * size_of::<model::Type>().div_ceil(5) + 8;
        let text = reader.text()?;
        reader.charge(text.len().saturating_mul(GROWTH))?;
        Self::from_json(text).map_err(|error| DecodeError::invalid(error.0))
    }

    fn schema() -> Schema {
        Schema::Named("json")
    }
}

/// A change that would break a released peer. `Display` says where, why, and what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BreakingChange {
    place: String,
    why: String,
}

impl fmt::Display for BreakingChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", Escaped(&self.place), Escaped(&self.why))
    }
}

/// Text that is not a description, or JSON that does not fit a described message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", Escaped(.0))]
pub struct SchemaError(pub(crate) String);
