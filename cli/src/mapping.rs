//! The types of a JSON document's fields.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum FieldType {
    I64,
    F64,
    Keyword,
    Text,
}

impl fmt::Display for FieldType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["i64", "f64", "keyword", "text"][*self as usize])
    }
}

/// Written as `year:i64,tag:keyword`. The order of the fields does not matter.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mapping(BTreeMap<String, FieldType>);

impl Mapping {
    pub fn get(&self, name: &str) -> Option<FieldType> {
        self.0.get(name).copied()
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, FieldType)> {
        self.0.iter().map(|(name, kind)| (name.as_str(), *kind))
    }

    /// The type of a field that can be sorted or counted by.
    pub fn column(&self, name: &str) -> Result<FieldType, String> {
        match self.get(name) {
            Some(FieldType::Text) => {
                Err(format!("field {name:?} is text; sort and count by a keyword or a number"))
            }
            Some(kind) => Ok(kind),
            None => {
                Err(format!("field {name:?} is not in the nodes' --mapping, which is \"{self}\""))
            }
        }
    }

    /// The type of a field that can be collapsed by.
    pub fn groups(&self, name: &str) -> Result<FieldType, String> {
        match self.get(name) {
            Some(kind @ (FieldType::Text | FieldType::F64)) => {
                Err(format!("field {name:?} is {kind}; collapse by a keyword or an i64"))
            }
            _ => self.column(name),
        }
    }
}

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut fields = BTreeMap::new();
        for field in text.split(',').map(str::trim).filter(|field| !field.is_empty()) {
            let (name, kind) =
                field.rsplit_once(':').ok_or(format!("{field:?} is not NAME:TYPE"))?;
            let (name, kind) = (name.trim(), kind.trim());
            let kind = FieldType::from_str(kind, true).map_err(|_| {
                format!("{kind:?} is not a type; the types are i64, f64, keyword and text")
            })?;
            let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_-@".contains(c));
            if !is_plain || name.is_empty() || name.starts_with(['_', '-']) {
                return Err(format!(
                    "{name:?} cannot be mapped; a name is that of a top-level field, has letters, digits, \
                     _, - and @, and does not begin with _ or -"
                ));
            }
            if fields.insert(name.to_owned(), kind).is_some() {
                return Err(format!("field {name:?} is mapped twice"));
            }
        }
        Ok(Self(fields))
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields: Vec<_> = self.fields().map(|(name, kind)| format!("{name}:{kind}")).collect();
        f.write_str(&fields.join(","))
    }
}
