//! Translates a cursor into the numbers of one segment, so that a match can be compared with it
//! without building a sort key.

use shardwire::search::{After, SortKeyError, SortKeyReader, Ties};
use shardwire::{Code, Failure};
use tantivy::{f64_to_u64, i64_to_u64};

use super::candidate::{Candidate, SortValue, oriented};
use super::values::{FieldValues, Lookup};
use crate::mapping::FieldType;
use crate::protocol::{MAX_SORT_FIELDS, SortField};

/// A place among a segment's [`Candidate`]s. Their numbers are doubled, which leaves the odd ones for
/// keywords and ids that the segment lacks.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentCursor {
    values: [SortValue<i128>; MAX_SORT_FIELDS],
    id: i128,
}

impl SegmentCursor {
    pub fn of_cursor(
        after: After<'_>,
        sort: &[SortField],
        columns: &[Option<FieldValues>],
        ids: &FieldValues,
    ) -> Result<Self, Failure> {
        let (mut key, mut values) =
            (SortKeyReader::new(after.sort_key()), [SortValue::default(); MAX_SORT_FIELDS]);
        for ((field, column), value) in sort.iter().zip(columns).zip(&mut values) {
            let found = read_value(&mut key, field, column.as_ref())?;
            let place = found.map(|Lookup { number, is_exact }| {
                let just_below = if field.descending { 1 } else { -1 };
                doubled(oriented(number, field)) + if is_exact { 0 } else { just_below }
            });
            *value = SortValue::new(place);
        }
        let id = match after.ties() {
            Ties::All => i128::MIN,
            Ties::None => i128::MAX,
            Ties::AfterDoc(doc) => {
                let Lookup { number, is_exact } = ids.seek(doc)?;
                doubled(number) - i128::from(!is_exact)
            }
        };
        Ok(Self { values, id })
    }

    pub fn precedes(&self, candidate: &Candidate) -> bool {
        let values = candidate.values.map(|value| SortValue::new(value.get().map(doubled)));
        *self < Self { values, id: doubled(candidate.id) }
    }
}

/// Reads the next value of the key, and looks it up among the numbers of its column.
fn read_value(
    key: &mut SortKeyReader<'_>,
    field: &SortField,
    column: Option<&FieldValues>,
) -> Result<Option<Lookup>, Failure> {
    let order = field.order();
    let number = match column.map(|column| (column, column.kind)) {
        None => key.f32(order).map(|score| score.map(|score| f64_to_u64(score.into()))),
        Some((_, FieldType::I64)) => key.i64(order).map(|value| value.map(i64_to_u64)),
        Some((_, FieldType::F64)) => key.f64(order).map(|value| value.map(f64_to_u64)),
        Some((column, _)) => {
            let keyword = key.bytes(order).map_err(of_another_sort)?;
            return keyword.map(|keyword| column.seek(&keyword)).transpose();
        }
    };
    Ok(number.map_err(of_another_sort)?.map(|number| Lookup { number, is_exact: true }))
}

fn doubled(number: u64) -> i128 {
    2 * i128::from(number)
}

fn of_another_sort(error: SortKeyError) -> Failure {
    let message = format!("the cursor does not fit the sort fields ({error}); search without it");
    Failure::permanent(Code::INVALID_REQUEST, message)
}
