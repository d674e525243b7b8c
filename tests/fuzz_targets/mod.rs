//! The bodies of the fuzz targets. Each `NAME.hex` beside them is a small corpus, one input a line.

pub mod compressed;
pub mod connection;
pub mod fetch;
pub mod frames;
pub mod messages;

use bytes::Bytes;
use shardwire::wire::schema::Schema;
use shardwire::wire::{self, AppVersion, Encode, Version, Versions};

/// The input, as a series of decisions. When it runs out, every decision is zero.
pub struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    /// Mostly small, and now and then anywhere up to the largest.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            255 => u64::MAX,
            shift @ 191.. => u64::from(self.byte()) << (shift - 191),
            small @ 128.. => u64::from(small - 128) * 256 + u64::from(self.byte()),
            tiny => tiny.into(),
        }
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let length = self.below(most + 1).min(self.0.len());
        self.0.split_off(..length).unwrap_or_default()
    }
}

pub fn all_versions() -> impl Iterator<Item = Versions> {
    (1..).map_while(Version::new).map(|transport| Versions::new(transport, AppVersion::FIRST))
}

pub fn encode(value: &impl Encode) -> Bytes {
    wire::to_bytes(value, Versions::new(Version::LATEST, AppVersion::FIRST)).unwrap()
}

/// A frame with any fields at all, and with checksums that are right.
pub fn frame(kind: u8, flags: u8, call: u64, remaining: u32, body: &[u8]) -> Vec<u8> {
    let numbers = [body.len() as u32, remaining, crc32fast::hash(body)].map(u32::to_be_bytes);
    let header = [&[kind, flags][..], &call.to_be_bytes(), numbers.as_flattened()].concat();
    [&header[..], &crc32fast::hash(&header).to_be_bytes(), body].concat()
}

/// Any valid encoding of a type, or `None` if it has no value at these versions.
pub fn valid_message(
    schema: &Schema,
    versions: Versions,
    choices: &mut Choices<'_>,
) -> Option<Bytes> {
    let all = |schemas: &mut dyn Iterator<Item = &Schema>, choices: &mut Choices<'_>| {
        Some(Bytes::from(
            schemas
                .map(|schema| valid_message(schema, versions, choices))
                .collect::<Option<Vec<_>>>()?
                .concat(),
        ))
    };
    let joined = |head: Bytes, tail: Bytes| Bytes::from([head, tail].concat());
    Some(match schema {
        Schema::Named("bool") => encode(&(choices.below(2) == 1)),
        Schema::Named("u32") => encode(&(choices.number() as u32)),
        Schema::Named("u64") => encode(&choices.number()),
        Schema::Named("f32") => encode(&f32::from_bits(choices.number() as u32)),
        Schema::Named("string") => encode(&String::from_utf8_lossy(choices.bytes(12)).into_owned()),
        Schema::Named("bytes") | Schema::Nested(_) => encode(&choices.bytes(20).to_vec()),
        Schema::Named("document") if choices.below(4) == 0 => encode(&0u8),
        Schema::Named("document") => {
            let source = choices.bytes(20).to_vec();
            joined(encode(&(source.len() + 1)), source.into())
        }
        Schema::Named("u8") => encode(&choices.byte()),
        Schema::Array(item, length) => all(&mut std::iter::repeat_n(&**item, *length), choices)?,
        Schema::Tuple(items) => all(&mut items.iter(), choices)?,
        Schema::Option(item) | Schema::List(item) | Schema::Packed(item) => {
            let count = choices.below(if matches!(schema, Schema::Option(_)) { 2 } else { 4 });
            let items = all(&mut std::iter::repeat_n(&**item, count), choices)?;
            joined(
                encode(&count),
                if matches!(schema, Schema::Packed(_)) { encode(&items) } else { items },
            )
        }
        Schema::Struct(_, fields, _) => all(
            &mut fields()
                .iter()
                .filter(|field| field.exists_at(versions))
                .flat_map(|field| &field.schema),
            choices,
        )?,
        Schema::Enum(_, variants, _) => {
            let variants: Vec<_> =
                variants().into_iter().filter(|variant| variant.exists_at(versions)).collect();
            let variant = variants.get(choices.below(variants.len().max(1)))?;
            joined(encode(&variant.tag?), all(&mut variant.schema.iter(), choices)?)
        }
        other => panic!("no way to make a {other:?}"),
    })
}
