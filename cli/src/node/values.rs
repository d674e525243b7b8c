//! Reads the columns that hits are sorted, counted and grouped by.

use shardwire::Failure;
use tantivy::columnar::{Column, StrColumn, TermOrdHit};
use tantivy::{DocId, SegmentReader};

use super::broken;
use crate::mapping::FieldType;

/// A field's values in one segment, as numbers in the values' own order. A keyword's is its ordinal.
pub struct Values {
    pub kind: FieldType,
    /// `None` if no document of the segment has the field.
    column: Option<Column<u64>>,
    dictionary: Option<StrColumn>,
}

impl Values {
    pub fn open(reader: &SegmentReader, name: &str, kind: FieldType) -> Result<Self, Failure> {
        let fields = reader.fast_fields();
        if kind == FieldType::Keyword {
            let dictionary = fields.str(name).map_err(broken)?;
            return Ok(Self {
                kind,
                column: dictionary.as_ref().map(|words| words.ords().clone()),
                dictionary,
            });
        }
        let column = fields.u64_lenient(name).map_err(broken)?.map(|(column, _)| column);
        Ok(Self { kind, column, dictionary: None })
    }

    pub fn of(&self, doc: DocId) -> impl Iterator<Item = u64> {
        self.column.iter().flat_map(move |column| column.values_for_doc(doc))
    }

    /// A keyword's ordinal, or else that of the next greater one, and whether it is its own.
    pub fn seek(&self, keyword: &[u8]) -> Result<(u64, bool), Failure> {
        let Some(words) = &self.dictionary else { return Ok((0, false)) };
        Ok(match words.dictionary().term_ord_or_next(keyword).map_err(broken)? {
            TermOrdHit::Exact(ordinal) => (ordinal, true),
            TermOrdHit::Next(ordinal) => (ordinal, false),
        })
    }

    /// Looks keywords up in one pass, because the dictionary can only be read forwards.
    pub fn terms(&self, ordinals: impl Iterator<Item = u64>) -> Result<Terms, Failure> {
        let Some(words) = &self.dictionary else { return Ok(Terms::default()) };
        let (mut ordinals, mut terms): (Vec<_>, Vec<_>) = (ordinals.collect(), Vec::new());
        ordinals.sort_unstable();
        ordinals.dedup();
        let found_all =
            words.dictionary().sorted_ords_to_term_cb(&ordinals, |term| terms.push(term.to_vec()));
        if found_all.map_err(broken)? {
            Ok(Terms { ordinals, terms })
        } else {
            Err(broken("a keyword is missing"))
        }
    }
}

#[derive(Default)]
pub struct Terms {
    ordinals: Vec<u64>,
    terms: Vec<Vec<u8>>,
}

impl Terms {
    pub fn get(&self, ordinal: u64) -> &[u8] {
        self.ordinals.binary_search(&ordinal).map_or(&[], |at| &self.terms[at])
    }
}
