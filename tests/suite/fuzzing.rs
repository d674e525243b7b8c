//! The fuzz targets, on their stored corpus and on seeded noise.

use std::fs;
use std::path::Path;

use crate::fuzz_targets;

fn replay(name: &str, target: fn(&[u8])) {
    let corpus =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fuzz_targets/{name}.hex"));
    let inputs = fs::read_to_string(corpus).unwrap();
    assert!(inputs.lines().count() > 0);
    inputs.lines().for_each(|input| target(&hex::decode(input).unwrap()));
    for seed in 0..300 {
        let mut noise = vec![0; seed];
        fastrand::Rng::with_seed(seed as u64).fill(&mut noise);
        target(&noise);
    }
}

#[test]
fn frames_decode_alike_however_they_are_split_and_encode_back() {
    replay("frames", fuzz_targets::frames::run);
}

#[test]
fn whatever_decodes_encodes_to_the_same_bytes() {
    replay("messages", fuzz_targets::messages::run);
}

#[test]
fn a_connection_stays_within_its_budget_whatever_its_peer_sends() {
    replay("connection", fuzz_targets::connection::run);
}

#[test]
fn a_compressed_frame_becomes_what_it_declares_or_fails_within_what_was_reserved() {
    replay("compressed", fuzz_targets::compressed::run);
}

/// FET-1, FET-3
#[test]
fn a_fetch_is_accepted_only_if_it_is_whole_and_in_order() {
    replay("fetch", fuzz_targets::fetch::run);
}
