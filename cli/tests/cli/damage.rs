//! Copies whose files are missing or damaged.

use std::fs;
use std::path::PathBuf;

use crate::support::*;

const ONE_SHARD: &str = "--shards 0 --of 1";

fn two_copies() -> Cluster {
    let cluster = Cluster::start(&[ONE_SHARD; 2]);
    cluster.fill("a.txt", "red fox\n");
    cluster
}

/// A file of the first copy's only segment.
fn segment_file(cluster: &Cluster, extension: &str) -> PathBuf {
    let entries = fs::read_dir(cluster.folder.path().join("0/shard-0")).unwrap();
    let mut paths = entries.map(|entry| entry.unwrap().path());
    paths.find(|path| path.extension().is_some_and(|found| found == extension)).unwrap()
}

/// Starts the first copy's node after it was killed, and waits for that to fail.
fn start_again(cluster: &Cluster) -> Ran {
    let data = cluster.folder.path().join("0");
    run(&format!("serve --listen 127.0.0.1:0 {ONE_SHARD} --data"), &[data.to_str().unwrap()])
}

#[test]
fn a_missing_file_fails_verify_and_the_next_start() {
    let mut cluster = two_copies();
    fs::remove_file(segment_file(&cluster, "pos")).unwrap();
    cluster.verify().assert_fails(1, &[&cluster.nodes[0].address, ".pos is missing"]);
    cluster.nodes[0].kill();
    start_again(&cluster).assert_fails(1, &["shard-0", ".pos is missing"]);
}

#[test]
fn a_flipped_bit_outside_the_sources_fails_verify() {
    let mut cluster = two_copies();
    cluster.nodes[0].kill();
    let path = segment_file(&cluster, "pos");
    let mut bytes = fs::read(&path).unwrap();
    bytes[0] ^= 1;
    fs::write(path, bytes).unwrap();
    cluster.nodes[0] = serve(&cluster.folder.path().join("0"), ONE_SHARD);
    cluster.verify().assert_fails(1, &[&cluster.nodes[0].address, ".pos is damaged"]);
}

#[test]
fn another_copy_stands_in_for_one_whose_index_cannot_be_read() {
    let mut cluster = two_copies();
    cluster.nodes[0].kill();
    // The two files have the same outer layout, so the shard opens and only a query meets the fault.
    fs::copy(segment_file(&cluster, "pos"), segment_file(&cluster, "term")).unwrap();
    cluster.nodes[0] = serve(&cluster.folder.path().join("0"), ONE_SHARD);
    assert_eq!(cluster.search("--hedge-after off", "red").found().1["total"], 1);
    cluster.nodes.pop();
    cluster.search("", "red").assert_fails(1, &["index failed"]);
}

#[test]
fn verify_checks_the_file_that_is_on_the_disk_now() {
    let cluster = two_copies();
    let path = segment_file(&cluster, "pos");
    let intact = fs::read(&path).unwrap();
    let mut flipped = intact.clone();
    flipped[0] ^= 1;
    for damaged in [&[], &intact[..5], &intact[..intact.len() - 1], &flipped] {
        fs::rename(cluster.file("new", damaged), &path).unwrap();
        cluster.verify().assert_fails(1, &[".pos is damaged"]);
    }
    fs::rename(cluster.file("new", intact), &path).unwrap();
    assert_eq!(cluster.verify().code, Some(0));
}

#[test]
fn verify_accepts_a_file_that_it_reads_in_several_blocks() {
    let cluster = Cluster::single();
    let mut random = fastrand::Rng::with_seed(1);
    cluster.fill("a.txt", String::from_iter((0..1 << 20).map(|_| random.alphanumeric())));
    assert_eq!(cluster.verify().code, Some(0));
}

#[test]
fn verify_fails_for_what_would_stop_the_next_start() {
    let cluster = Cluster::start(&[ONE_SHARD]);
    cluster.fill("a.txt", "red fox\n");
    let shard = cluster.folder.path().join("0/shard-0");
    let postings = segment_file(&cluster, "idx");
    // The checksum does not cover the footer, which names the format.
    let mut unknown_format = fs::read(&postings).unwrap();
    let key = b"\"index_format_version\":";
    let at = unknown_format.windows(key.len()).rposition(|found| found == key).unwrap();
    unknown_format[at + key.len()] = b'1';
    let other_schema =
        fs::read_to_string(shard.join("meta.json")).unwrap().replace("_text", "_next");
    let field_twice = other_schema.replace("_next", "_id").into_bytes();
    for (path, damaged, cause) in [
        (shard.join("meta.json"), field_twice, "one of its files is damaged"),
        (shard.join("meta.json"), other_schema.into_bytes(), "meta.json is damaged"),
        (shard.join("../shardwire.json"), Vec::new(), "shardwire.json is damaged"),
        (postings, unknown_format, ".idx is damaged"),
        (shard.join(".managed.json"), b"[".to_vec(), ".managed.json"),
        (shard.join("copy.json"), Vec::new(), "copy.json is damaged"),
    ] {
        let intact = fs::read(&path).unwrap();
        fs::rename(cluster.file("new", damaged), &path).unwrap();
        cluster.verify().assert_fails(1, &[cause]);
        fs::rename(cluster.file("new", intact), &path).unwrap();
    }
    assert_eq!(cluster.verify().code, Some(0));
}

#[test]
fn verify_fails_if_the_disk_has_gone_back_to_an_earlier_commit() {
    let cluster = Cluster::start(&[ONE_SHARD]);
    let commit = cluster.folder.path().join("0/shard-0/meta.json");
    cluster.fill("a.txt", "red fox\nbrown bear\n");
    let earlier = fs::read(&commit).unwrap();
    // This replaces the first line's document, so the number of documents stays the same.
    cluster.fill("a.txt", "grey wolf\n");
    fs::write(commit, earlier).unwrap();
    cluster.verify().assert_fails(1, &["other documents than the node serves"]);
}

#[test]
fn a_file_that_makes_the_index_panic_fails_the_start_with_advice() {
    let mut cluster = two_copies();
    cluster.nodes[0].kill();
    fs::write(segment_file(&cluster, "term"), "short").unwrap();
    let ran = start_again(&cluster);
    assert_eq!(ran.code, Some(1), "{ran:?}");
    assert!(ran.err.contains("shard-0: one of its files is damaged"), "{ran:?}");
}

#[test]
fn a_wrong_count_of_documents_or_deletes_fails_verify_and_the_next_start() {
    for (right, wrong) in [
        ("max_doc\": 3", "max_doc\": 2"),
        ("deleted_docs\": 1", "deleted_docs\": 3"),
        ("deleted_docs\": 1", "deleted_docs\": 0"),
    ] {
        let mut cluster = Cluster::start(&[ONE_SHARD]);
        cluster.fill("a.txt", "red\nfox\nden\n");
        cluster.fill("a.txt", "grey\n");
        let commit = cluster.folder.path().join("0/shard-0/meta.json");
        fs::write(&commit, fs::read_to_string(&commit).unwrap().replace(right, wrong)).unwrap();
        cluster.verify().assert_fails(1, &["meta.json or a file"]);
        cluster.nodes[0].kill();
        start_again(&cluster).assert_fails(1, &["meta.json or a file"]);
    }
}

#[test]
fn verify_names_a_data_folder_that_is_gone_and_does_not_make_it_again() {
    let cluster = Cluster::start(&[ONE_SHARD]);
    let data = cluster.folder.path().join("0");
    fs::rename(&data, cluster.folder.path().join("moved")).unwrap();
    cluster.verify().assert_fails(1, &["cannot read", "shardwire.json"]);
    assert!(!data.exists());
}

/// The node has opened a damaged file, and the intact one has since been put back.
#[test]
fn verify_names_damage_in_the_files_that_the_node_still_has_open() {
    let mut cluster = Cluster::start(&[ONE_SHARD]);
    cluster.fill("a.txt", String::from_iter((0..50).map(|number| format!("word{number}\n"))));
    let (path, data) = (segment_file(&cluster, "store"), cluster.folder.path().join("0"));
    let intact = fs::read(&path).unwrap();
    cluster.nodes[0].kill();
    let mut damaged = intact.clone();
    damaged[5..20].fill(0xff);
    fs::rename(cluster.file("new", damaged), &path).unwrap();
    cluster.nodes[0] = serve(&data, ONE_SHARD);
    fs::rename(cluster.file("new", intact), &path).unwrap();
    cluster.verify().assert_fails(1, &["that the node has open is damaged"]);
}

#[test]
fn a_damaged_file_of_columns_is_named_at_the_start_before_it_is_parsed() {
    let mut cluster = two_copies();
    cluster.nodes[0].kill();
    let path = segment_file(&cluster, "fast");
    let mut bytes = fs::read(&path).unwrap();
    bytes[5] ^= 1;
    fs::write(path, bytes).unwrap();
    start_again(&cluster).assert_fails(1, &[".fast is damaged"]);
}
