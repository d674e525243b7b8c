//! A description for people. Its names may be a peer's, so they are escaped.

use std::fmt::{self, Display, Formatter};

use super::model::{Definition, Document, Field, Life, Threshold, Type};
use crate::util::Escaped;

impl Display for Document {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let ([min, max], [app_min, app_max]) = (self.transport_versions, self.app_versions);
        write!(
            f,
            "transport versions {min} to {max}, application versions {app_min} to {app_max}"
        )?;
        for (name, action) in &self.actions {
            let rest = if action.prefix { "*" } else { "" };
            write!(f, "\n\n{} {}{rest}", action.kind(), Escaped(name))?;
            action.messages().try_for_each(|(role, message)| write!(f, "\n  {role}: {message}"))?;
        }
        for (name, definition) in &self.types {
            match definition {
                Definition::Struct(fields) => {
                    write!(f, "\n\nstruct {}", Escaped(name))?;
                    fields.iter().try_for_each(|field| write!(f, "\n  {field}"))?;
                }
                Definition::Enum(variants) => {
                    write!(f, "\n\nenum {}", Escaped(name))?;
                    for variant in variants {
                        write!(f, "\n  {} {}", variant.number, Escaped(&variant.name))?;
                        if variant.value != Type::Unit {
                            write!(f, ": {}", variant.value)?;
                        }
                        variant.life().fmt(f)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(length) => write!(f, "fixed({length})"),
            Self::Array(item, length) => write!(f, "array({item}, {length})"),
            Self::Option(value) => write!(f, "option({value})"),
            Self::List(item) => write!(f, "list({item})"),
            Self::Set(item) => write!(f, "set({item})"),
            Self::Map(key, value) => write!(f, "map({key}, {value})"),
            Self::Packed(item) => write!(f, "packed({item})"),
            Self::Nested(value) => write!(f, "nested({value})"),
            Self::Tuple(items) => write!(f, "tuple({})", joined(items)),
            Self::Fields(fields) => write!(f, "{{ {} }}", joined(fields)),
            Self::Named(name) => Escaped(name).fmt(f),
            Self::Opaque(name) => write!(f, "opaque({})", Escaped(name)),
            plain => f.write_str(&format!("{plain:?}").to_lowercase()),
        }
    }
}

impl Display for Field {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let ignorable = if self.ignorable { " [ignorable]" } else { "" };
        write!(f, "{}: {}{}{ignorable}", Escaped(&self.name), self.value, self.life())
    }
}

impl Display for Life {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        [("since", self.since), ("until", self.until)].iter().try_for_each(|bound| match bound {
            (word, Some(Threshold::Transport(at))) => write!(f, " [{word} transport {at}]"),
            (word, Some(Threshold::Application(at))) => write!(f, " [{word} {at}]"),
            (_, None) => Ok(()),
        })
    }
}

fn joined(items: &[impl Display]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(", ")
}
