//! A cursor in the terms of one segment, so that no match needs its sort key built to be held against it.

use shardwire::search::{After, SortKeyError, SortKeyReader, Ties};
use shardwire::{Code, Failure};
use tantivy::{f64_to_u64, i64_to_u64};

use super::rank::{Candidate, oriented};
use super::values::Values;
use crate::mapping::FieldType;
use crate::protocol::{MAX_SORT_FIELDS, SortField};

/// A place among a segment's [`Candidate`]s. Their numbers are doubled, which leaves the odd ones for
/// keywords and ids that the segment lacks.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    values: [(bool, i128); MAX_SORT_FIELDS],
    id: i128,
}

impl Place {
    pub fn of_cursor(
        after: After<'_>,
        sort: &[SortField],
        columns: &[Option<Values>],
        ids: &Values,
    ) -> Result<Self, Failure> {
        let (mut key, mut values) =
            (SortKeyReader::new(after.sort_key()), [(false, 0); MAX_SORT_FIELDS]);
        for ((field, column), value) in sort.iter().zip(columns).zip(&mut values) {
            let found = read_value(&mut key, field, column.as_ref())?;
            let place = found.map(|(number, is_there)| {
                let just_below = if field.descending { 1 } else { -1 };
                doubled(oriented(number, field)) + if is_there { 0 } else { just_below }
            });
            *value = (place.is_none(), place.unwrap_or(0));
        }
        let id = match after.ties() {
            Ties::All => i128::MIN,
            Ties::None => i128::MAX,
            Ties::AfterDoc(doc) => {
                let (ordinal, is_there) = ids.seek(doc)?;
                doubled(ordinal) - i128::from(!is_there)
            }
        };
        Ok(Self { values, id })
    }

    pub fn precedes(&self, candidate: &Candidate) -> bool {
        let values = candidate.values.map(|(is_missing, value)| (is_missing, doubled(value)));
        *self < Self { values, id: doubled(candidate.id) }
    }
}

/// The next value of the key as its column numbers it, and whether it is that or just below.
fn read_value(
    key: &mut SortKeyReader<'_>,
    field: &SortField,
    column: Option<&Values>,
) -> Result<Option<(u64, bool)>, Failure> {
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
    Ok(number.map_err(of_another_sort)?.map(|number| (number, true)))
}

fn doubled(number: u64) -> i128 {
    2 * i128::from(number)
}

fn of_another_sort(error: SortKeyError) -> Failure {
    let message = format!("the cursor does not fit the sort fields ({error}); search without it");
    Failure::permanent(Code::INVALID_REQUEST, message)
}
