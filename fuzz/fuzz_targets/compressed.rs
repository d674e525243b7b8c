#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| shardwire_fuzz::compressed::run(input));
