//! Turns sort values into bytes that compare in rank order, and back.
//!
//! The wire knows only the bytes. Nodes of different releases must still make the same ones, so
//! this layout is frozen as well, in `spec/search.md`.

const MISSING_FIRST: u8 = 0;
const PRESENT: u8 = 1;
const MISSING_LAST: u8 = 2;

/// Which way one value of a key sorts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Order {
    descending: bool,
    missing_first: bool,
}

impl Order {
    /// The least first, and missing values last.
    pub const ASCENDING: Self = Self { descending: false, missing_first: false };
    /// The greatest first, and missing values last.
    pub const DESCENDING: Self = Self { descending: true, missing_first: false };

    /// Puts missing values first instead.
    #[must_use]
    pub const fn missing_first(self) -> Self {
        Self { missing_first: true, ..self }
    }

    fn mask(self) -> u8 {
        if self.descending { 0xff } else { 0 }
    }
}

/// Builds a hit's sort key from its values, the most significant first. The lower key ranks first.
///
/// ```
/// use shardwire::search::{Order, SortKey, SortKeyReader};
///
/// let mut newer = SortKey::new();
/// newer.i64(Some(2024), Order::DESCENDING).bytes(Some(b"b"), Order::ASCENDING);
/// let mut older = SortKey::new();
/// older.i64(Some(1999), Order::DESCENDING).bytes(None, Order::ASCENDING);
/// assert!(newer < older);
///
/// let mut values = SortKeyReader::new(older.as_ref());
/// assert_eq!(values.i64(Order::DESCENDING)?, Some(1999));
/// assert_eq!(values.bytes(Order::ASCENDING)?, None);
/// # Ok::<(), shardwire::search::SortKeyError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SortKey(Vec<u8>);

impl SortKey {
    /// A key without values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Empties the key and keeps its memory, for the next hit.
    pub fn clear(&mut self) -> &mut Self {
        self.0.clear();
        self
    }

    /// Appends an unsigned number, or that it is missing.
    pub fn u64(&mut self, value: Option<u64>, order: Order) -> &mut Self {
        self.push(value.map(u64::to_be_bytes), order)
    }

    /// Appends a signed number, or that it is missing.
    pub fn i64(&mut self, value: Option<i64>, order: Order) -> &mut Self {
        self.u64(value.map(|value| value.cast_unsigned() ^ (1 << 63)), order)
    }

    /// Appends a float, in the order of [`f64::total_cmp`]: `-0.0` is below `0.0`.
    ///
    /// NaN counts as missing. By its bits it would rank first or last, as the processor that made
    /// it chose its sign.
    pub fn f64(&mut self, value: Option<f64>, order: Order) -> &mut Self {
        let ordered = |bits: u64| if bits >> 63 == 1 { !bits } else { bits | (1 << 63) };
        self.u64(value.filter(|value| !value.is_nan()).map(f64::to_bits).map(ordered), order)
    }

    /// Like [`SortKey::f64`], in half the bytes. Scores are usually these.
    pub fn f32(&mut self, value: Option<f32>, order: Order) -> &mut Self {
        let ordered = |bits: u32| if bits >> 31 == 1 { !bits } else { bits | (1 << 31) };
        let value = value.filter(|value| !value.is_nan());
        self.push(value.map(f32::to_bits).map(ordered).map(u32::to_be_bytes), order)
    }

    /// Appends bytes or text, compared as unsigned bytes. Empty is a value, and not missing.
    pub fn bytes(&mut self, value: Option<&[u8]>, order: Order) -> &mut Self {
        // 0 0 ends the value and 0 255 is a zero in it, so a prefix sorts before what extends it.
        let escaped = value.map(|value| {
            let bytes = value.iter().flat_map(|&byte| [Some(byte), (byte == 0).then_some(0xff)]);
            bytes.flatten().chain([0, 0])
        });
        self.push(escaped, order)
    }

    fn push(&mut self, value: Option<impl IntoIterator<Item = u8>>, order: Order) -> &mut Self {
        match value {
            Some(bytes) => {
                self.0.push(PRESENT);
                self.0.extend(bytes.into_iter().map(|byte| byte ^ order.mask()));
            }
            None => self.0.push(if order.missing_first { MISSING_FIRST } else { MISSING_LAST }),
        }
        self
    }
}

impl AsRef<[u8]> for SortKey {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Reads the values back out of a key, with the types and orders that built it.
///
/// Each method gives `None` for a missing value, and an error if the bytes cannot be such a value.
/// A key does not record its types and orders, so reading with others may give a wrong value.
#[derive(Clone, Debug)]
pub struct SortKeyReader<'a>(&'a [u8]);

#[allow(clippy::missing_errors_doc, reason = "the type says it once")]
impl<'a> SortKeyReader<'a> {
    /// Starts at the key's first value.
    pub fn new(key: &'a [u8]) -> Self {
        Self(key)
    }

    /// Reads an unsigned number.
    pub fn u64(&mut self, order: Order) -> Result<Option<u64>, SortKeyError> {
        self.is_present()?.then(|| self.take(order).map(u64::from_be_bytes)).transpose()
    }

    /// Reads a signed number.
    pub fn i64(&mut self, order: Order) -> Result<Option<i64>, SortKeyError> {
        Ok(self.u64(order)?.map(|value| (value ^ (1 << 63)).cast_signed()))
    }

    /// Reads an `f64`.
    pub fn f64(&mut self, order: Order) -> Result<Option<f64>, SortKeyError> {
        let bits = |ordered: u64| if ordered >> 63 == 1 { ordered ^ (1 << 63) } else { !ordered };
        Ok(self.u64(order)?.map(bits).map(f64::from_bits))
    }

    /// Reads an `f32`.
    pub fn f32(&mut self, order: Order) -> Result<Option<f32>, SortKeyError> {
        let bits = |ordered: u32| if ordered >> 31 == 1 { ordered ^ (1 << 31) } else { !ordered };
        let ordered = self.is_present()?.then(|| self.take(order)).transpose()?;
        Ok(ordered.map(u32::from_be_bytes).map(bits).map(f32::from_bits))
    }

    /// Reads bytes or text.
    pub fn bytes(&mut self, order: Order) -> Result<Option<Vec<u8>>, SortKeyError> {
        if !self.is_present()? {
            return Ok(None);
        }
        let mut value = Vec::new();
        loop {
            match self.take(order)? {
                [0] => match self.take(order)? {
                    [0] => return Ok(Some(value)),
                    [0xff] => value.push(0),
                    _ => return Err(SortKeyError(())),
                },
                [byte] => value.push(byte),
            }
        }
    }

    fn is_present(&mut self) -> Result<bool, SortKeyError> {
        match self.take(Order::ASCENDING)? {
            [PRESENT] => Ok(true),
            [MISSING_FIRST | MISSING_LAST] => Ok(false),
            _ => Err(SortKeyError(())),
        }
    }

    fn take<const N: usize>(&mut self, order: Order) -> Result<[u8; N], SortKeyError> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(SortKeyError(()))?;
        self.0 = rest;
        Ok(bytes.map(|byte| byte ^ order.mask()))
    }
}

/// A sort key does not hold the value that was asked for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the sort key holds no such value; read it with the types and orders that built it")]
pub struct SortKeyError(());
