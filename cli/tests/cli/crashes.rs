//! A node that is killed, or whose disk fails, at each step of a commit that overwrites.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::*;

const SHARD: &str = "--shards 0 --of 1";

fn lines(ids: std::ops::Range<u32>, text: &str) -> String {
    ids.map(|id| format!("{{\"id\": {id}, \"text\": \"{text}\"}}\n")).collect()
}

/// Runs `recover` after each step has struck, with the load's outcome, and then the same load.
/// Returns the number of steps.
fn at_each_step(fault: &str, recover: impl Fn(&mut Cluster, &Ran)) -> usize {
    let mut cluster = Cluster::start(&[SHARD]);
    let folder = cluster.folder.path().to_owned();
    let [library, before, data, armed, struck] =
        ["failing_disk.so", "before", "victim", "armed", "struck"].map(|name| folder.join(name));
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/failing_disk.c");
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).arg("-ldl");
    assert!(compile.status().unwrap().success());

    // The page overwrites a part of each of two segments, and adds a document.
    cluster.load("--page 4", &cluster.file("old.jsonl", lines(0..8, "old")));
    let old = cluster.sources();
    copy_folder(&folder.join("0"), &before);
    let page = cluster.file("new.jsonl", lines(2..6, "new") + &lines(8..9, "new"));
    cluster.load("", &page);
    let (new, mut healthy) = (cluster.sources(), cluster.nodes.pop());
    assert_eq!((old.len(), new.len()), (8, 9));

    for step in 0.. {
        copy_folder(&before, &data);
        let mut serving = command(
            &format!("serve --listen 127.0.0.1:0 {SHARD} --data"),
            &[data.to_str().unwrap()],
        );
        serving.envs([("LD_PRELOAD", &library), ("ARMED", &armed), ("STRUCK", &struck)]);
        serving.env("FAULT", fault).env("STEP", step.to_string());
        cluster.nodes.push(Listener::start(serving));
        fs::write(&armed, "").unwrap();
        let hit = cluster.load("--retries 0", &page);
        fs::remove_file(&armed).unwrap();
        if fs::remove_dir(&struck).is_err() {
            assert_eq!(hit.code, Some(0), "{hit:?}");
            return step;
        }

        recover(&mut cluster, &hit);
        let found = cluster.sources();
        if found != new {
            assert_eq!(found, old, "step {step}: a page is stored whole or not at all");
            assert_eq!(hit.code, Some(1), "step {step}: a load that stored nothing must fail");
        }
        let again = cluster.load("--retries 0", &page);
        assert_eq!(again.code, Some(0), "step {step}: {again:?}");
        assert_eq!(cluster.sources(), new, "step {step}");
        cluster.nodes.extend(healthy);
        let verified = cluster.verify();
        assert_eq!(verified.code, Some(0), "{verified:?}");
        assert_eq!(verified.lines()[0]["copies"], 2, "{verified:?}");
        healthy = cluster.nodes.pop();
        cluster.nodes.clear();
        fs::remove_dir_all(&data).unwrap();
    }
    unreachable!()
}

/// The load has named the cause, and the node still holds its folder.
fn assert_explained(cluster: &Cluster, load: &Ran, words: &[&str]) {
    // Collecting garbage after the commit may fail without harm.
    if load.code != Some(0) {
        load.assert_fails(1, words);
    }
    let data = cluster.folder.path().join("victim");
    // The address is taken, so that a second node which gets past the lock ends too.
    run(
        &format!("serve --listen {} {SHARD} --data", cluster.nodes[0].address),
        &[data.to_str().unwrap()],
    )
    .assert_fails(1, &["another node is serving it"]);
}

#[test]
fn after_a_kill_at_any_step_and_a_restart_the_same_load_finishes() {
    let steps = at_each_step("kill", |cluster, _| {
        cluster.nodes[0].kill();
        cluster.nodes[0] = serve(&cluster.folder.path().join("victim"), SHARD);
    });
    assert!(steps > 50, "{steps}");
}

#[test]
fn a_disk_that_is_full_at_any_step_is_named_and_the_same_load_finishes_when_it_has_room() {
    let words = ["No space left on device", "make room"];
    let steps = at_each_step("full", |cluster, load| assert_explained(cluster, load, &words));
    assert!(steps > 30, "{steps}");
}

#[test]
fn a_lack_of_descriptors_at_any_step_is_named_and_the_same_load_finishes_when_it_is_over() {
    let words = ["Too many open files", "ulimit -n"];
    let steps =
        at_each_step("descriptors", |cluster, load| assert_explained(cluster, load, &words));
    assert!(steps > 20, "{steps}");
}
