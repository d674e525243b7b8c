//! Reads the columns that hits are sorted, counted and grouped by.

use shardwire::Failure;
use tantivy::columnar::{Column, StrColumn, TermOrdHit};
use tantivy::{DocId, SegmentReader};

use super::index_failure;
use crate::mapping::FieldType;

/// A field's values in one segment, as numbers in the values' own order. A keyword's is its ordinal.
pub struct FieldValues {
    pub kind: FieldType,
    /// `None` if no document of the segment has the field.
    column: Option<Column<u64>>,
    dictionary: Option<StrColumn>,
}

impl FieldValues {
    pub fn open(reader: &SegmentReader, name: &str, kind: FieldType) -> Result<Self, Failure> {
        let fields = reader.fast_fields();
        if kind == FieldType::Keyword {
            let dictionary = fields.str(name).map_err(index_failure)?;
            return Ok(Self {
                kind,
                column: dictionary.as_ref().map(|words| words.ords().clone()),
                dictionary,
            });
        }
        let column = fields.u64_lenient(name).map_err(index_failure)?.map(|(column, _)| column);
        Ok(Self { kind, column, dictionary: None })
    }

    pub fn of(&self, doc: DocId) -> impl Iterator<Item = u64> {
        self.column.iter().flat_map(move |column| column.values_for_doc(doc))
    }

    /// Finds where a keyword stands among those of the segment.
    pub fn seek(&self, keyword: &[u8]) -> Result<Lookup, Failure> {
        let Some(words) = &self.dictionary else {
            return Ok(Lookup { number: 0, is_exact: false });
        };
        Ok(match words.dictionary().term_ord_or_next(keyword).map_err(index_failure)? {
            TermOrdHit::Exact(ordinal) => Lookup { number: ordinal, is_exact: true },
            TermOrdHit::Next(ordinal) => Lookup { number: ordinal, is_exact: false },
        })
    }

    /// Looks keywords up in one pass, because the dictionary can only be read forwards.
    pub fn terms(&self, ordinals: impl Iterator<Item = u64>) -> Result<Keywords, Failure> {
        let Some(words) = &self.dictionary else { return Ok(Keywords::default()) };
        let (mut ordinals, mut terms): (Vec<_>, Vec<_>) = (ordinals.collect(), Vec::new());
        ordinals.sort_unstable();
        ordinals.dedup();
        let found_all =
            words.dictionary().sorted_ords_to_term_cb(&ordinals, |term| terms.push(term.to_vec()));
        if found_all.map_err(index_failure)? {
            Ok(Keywords { ordinals, terms })
        } else {
            Err(index_failure("a keyword is missing"))
        }
    }
}

/// Where a value stands among a column's numbers.
pub struct Lookup {
    /// The value's own number if it `is_exact`, and else that of the next greater value.
    pub number: u64,
    pub is_exact: bool,
}

/// The keywords for some ordinals.
#[derive(Default)]
pub struct Keywords {
    ordinals: Vec<u64>,
    terms: Vec<Vec<u8>>,
}

impl Keywords {
    pub fn get(&self, ordinal: u64) -> &[u8] {
        self.ordinals.binary_search(&ordinal).map_or(&[], |at| &self.terms[at])
    }
}
