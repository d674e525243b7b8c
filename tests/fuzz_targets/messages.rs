//! Every message at every version: what decodes must encode to the same bytes.

use bytes::Bytes;
use shardwire::breaker::Breaker;
use shardwire::internals::{BuiltIn, Style, built_in_messages, to_json};
use shardwire::search::Cursor;
use shardwire::wire::DecodeErrorKind;

use super::{Choices, all_versions, valid_message};

pub fn run(input: &[u8]) {
    let mut choices = Choices(input);
    let messages = built_in_messages();
    let BuiltIn { schema, recode } = &messages[choices.below(messages.len())];
    let budget = Breaker::new(1 << (8 + choices.below(12)));
    let raw = Bytes::copy_from_slice(choices.0);
    check_cursor(&raw);
    for versions in all_versions() {
        match recode(&raw, versions, &budget) {
            Ok(again) => assert_eq!(again, raw),
            Err(error) if error.kind() == DecodeErrorKind::OverBudget => {}
            Err(error) => {
                let with_room = recode(&raw, versions, &Breaker::new(1 << 20));
                assert!(with_room.is_err(), "a lack of room was reported as: {error}");
            }
        }
        to_json(schema, &raw, versions, Style::Brief).ok();
        if let Some(valid) = valid_message(schema, versions, &mut Choices(&raw)) {
            assert_eq!(recode(&valid, versions, &Breaker::new(1 << 20)).unwrap(), valid);
            to_json(schema, &valid, versions, Style::Full).unwrap();
        }
        assert_eq!(budget.used(), 0);
    }
}

/// The same for a cursor's text, with a valid checksum.
fn check_cursor(parts: &[u8]) {
    let body = [&[1], parts].concat();
    let bytes = body.iter().copied().chain(crc32fast::hash(&body).to_be_bytes());
    let text = String::from_iter(bytes.map(|byte| format!("{byte:02x}")));
    if let Ok(cursor) = text.parse::<Cursor>() {
        assert_eq!(cursor.to_string(), text);
    }
}
