//! Generates the services of the tests and the example, with protox so that no `protoc` is needed.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=interop.proto");
    println!("cargo::rerun-if-changed=store.proto");
    tonic_prost_build::configure().compile_fds(protox::compile(["store.proto"], ["."])?)?;
    let files = protox::compile(["interop.proto"], ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("interop.bin"), files.encode_to_vec())?;
    Ok(tonic_prost_build::configure().generate_default_stubs(true).compile_fds(files)?)
}
