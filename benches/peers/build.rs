//! Generates the Thrift peer, and the gRPC peers with protox so that no `protoc` is needed.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use tonic_prost_build::configure;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let tuned = PathBuf::from(env::var("OUT_DIR")?).join("tuned");
    fs::create_dir_all(&tuned)?;
    let bench = protox::compile(["bench.proto"], ["proto"])?;
    configure().out_dir(tuned).bytes(".").compile_fds(bench.clone())?;
    configure().compile_fds(bench)?;
    configure().bytes(".").compile_fds(protox::compile(["search.proto"], ["proto"])?)?;
    volo_build::Builder::thrift().add_service("proto/bench.thrift").write()?;
    Ok(())
}
