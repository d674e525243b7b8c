//! `serve` and `stats`.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::support::*;

#[test]
fn a_node_drains_on_sigterm_and_its_folder_refuses_other_settings() {
    let mut cluster = Cluster::single();
    cluster.fill("books.jsonl", books(10));
    let data = cluster.folder.path().join("0");
    let attempt = |options: &str| {
        run(&format!("serve --listen 127.0.0.1:0 {options} --data"), &[data.to_str().unwrap()])
    };
    attempt("--shards 0 --of 1").assert_fails(1, &["another node"]);
    signal(&cluster.nodes[0].child, "TERM");
    assert!(cluster.nodes[0].child.wait().unwrap().success());

    attempt("--shards 0 --of 2").assert_fails(1, &["--of 1", "--of 2"]);
    attempt("--shards 0 --of 1 --mapping year:f64").assert_fails(1, &["year:i64", "year:f64"]);
    attempt("--shards 1 --of 1").assert_fails(2, &["no shard 1"]);
    attempt("--shards 0 --of 1 --mapping year:date").assert_fails(2, &["not a type"]);
    let same = format!(
        "--shards 0 --of 1 --mapping price:f64,tag:keyword,year:i64 --listen {}",
        cluster.nodes[0].address
    );
    let stats = serve(&data, &same).stats();
    assert_eq!(stats["documents"], 10);
    assert_eq!(stats["budget"]["limit"], 64 << 20);
    fs::write(data.join("shardwire.json"), r#"{"format": 2}"#).unwrap();
    attempt("--shards 0 --of 1").assert_fails(1, &["format version 2"]);
}

#[test]
fn a_node_does_not_start_with_an_empty_shard_in_place_of_a_full_one() {
    let mut cluster = Cluster::start(&["--shards 0 --of 2", "--shards 1 --of 2"]);
    cluster.fill("books.jsonl", books(10));
    cluster.nodes[0].kill();
    let data = cluster.folder.path().join("0");
    let attempt = |shards: &str| {
        let line = format!("serve --listen 127.0.0.1:0 --shards {shards} --of 2 --data");
        run(&line, &[data.to_str().unwrap()])
    };
    attempt("1").assert_fails(1, &["shard-0", "no shard 1", "--shards"]);
    assert!(serve(&data, "--shards 0,1 --of 2").kill().contains("shard 1 is new"));
    fs::remove_file(data.join("shard-0/meta.json")).unwrap();
    attempt("0").assert_fails(1, &["no meta.json"]);
    fs::write(data.join("shardwire.json"), "{}").unwrap();
    attempt("0").assert_fails(1, &["damaged"]);
}

#[test]
fn a_data_folder_of_format_1_opens_whole() {
    let cluster = Cluster::of_format_1();
    assert_eq!(cluster.sources(), sorted_lines(&books(12)));
    assert_eq!(cluster.search("--sort year:desc --size 1", "red").found().0[0]["id"], "b6");
    cluster.fill("books.jsonl", books(13));
    assert_eq!(cluster.sources().len(), 13);
}

#[test]
fn the_first_connection_in_each_foreign_protocol_is_logged_and_repeats_are_not() {
    let mut cluster = Cluster::single();
    for first in [&b"GET / HTTP/1.1\r\n"[..], b"PRI * HTTP/2.0\r\n", b"\x16\x03\x01"].repeat(20) {
        let mut stranger = TcpStream::connect(&cluster.nodes[0].address).unwrap();
        stranger.write_all(first).unwrap();
        assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
    }
    let log = cluster.nodes[0].kill();
    assert_eq!(
        ["speak HTTP;", "speak HTTP/2;", "speak TLS;"].map(|kind| log.matches(kind).count()),
        [1; 3],
        "{log}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_file_descriptors_neither_ends_the_node_nor_keeps_a_client_out() {
    let mut cluster = Cluster::single();
    let node = &mut cluster.nodes[0];
    let pid = node.child.id();
    let is_free = |number: &u64| fs::read_link(format!("/proc/{pid}/fd/{number}")).is_err();
    let leave_free = |count: usize| {
        let limit = (0..).filter(is_free).nth(count).unwrap();
        rlimit::prlimit(pid as i32, rlimit::Resource::NOFILE, Some((limit, 1024)), None).unwrap();
    };
    leave_free(1);
    assert_eq!(node.stats()["documents"], 0);

    leave_free(40);
    let idle: Vec<_> = (0..300).map(|_| TcpStream::connect(&node.address).unwrap()).collect();
    assert_eq!(node.stats()["documents"], 0);
    drop(idle);
    assert_eq!(node.kill().matches("cannot accept").count(), 1);
}

#[test]
fn load_search_and_stats_work_over_mutual_tls_and_fail_without_a_certificate() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, pem: String| {
        fs::write(folder.path().join(name), pem).unwrap();
        folder.path().join(name).display().to_string()
    };
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (authority, key) = (
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let certificate = CertificateParams::new(["127.0.0.1".to_owned()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    let trust = format!("--tls-ca {}", write("ca.pem", authority.pem()));
    let mutual = format!(
        "{trust} --tls-cert {} --tls-key {}",
        write("own.pem", certificate.pem()),
        write("own.key", key.serialize_pem())
    );

    let cluster = Cluster::start(&[&format!("--shards 0 --of 1 {mutual}")]);
    let file = cluster.file("one.txt", "secret");
    assert_eq!(cluster.load(&mutual, &file).code, Some(0));
    assert_eq!(cluster.search(&mutual, "secret").found().0.len(), 1);
    assert_eq!(
        run(&format!("stats --json {mutual}"), &[&cluster.nodes[0].address]).lines()[0]["documents"],
        1
    );
    cluster.search(&trust, "*").assert_fails(1, &["certificate"]);
    cluster.load("", &file).assert_fails(1, &["speak TLS"]);
}

#[test]
fn one_budget_covers_a_nodes_answers_too_and_they_wait_for_it() {
    let cluster = Cluster::start(&["--shards 0 --of 1 --budget 2MiB"]);
    let text: String =
        (0..300).map(|number| format!("{number} {}\n", "-".repeat(20_000))).collect();
    let loaded = cluster.load("--page 2", &cluster.file("large.txt", text));
    assert_eq!(loaded.code, Some(0), "{}", loaded.err);
    let peak = || cluster.nodes[0].stats()["budget"]["peak"].as_u64().unwrap();
    assert!(peak() < 200_000);

    std::thread::scope(|scope| {
        for version in [2, 3].repeat(6) {
            let options = format!("--size 300 --max-version {version}");
            let cluster = &cluster;
            scope.spawn(move || assert_eq!(cluster.search(&options, "*").found().0.len(), 300));
        }
    });
    // The requests are small, so only the answers can have raised the peak this far.
    assert!(peak() >= 250_000, "{}", peak());
}

#[cfg(target_os = "linux")]
#[test]
fn only_shards_that_are_being_written_have_threads() {
    let shards = Vec::from_iter((0..60).map(|shard| shard.to_string())).join(",");
    let cluster = Cluster::start(&[&format!("--shards {shards} --of 60")]);
    let writers = || {
        let threads = fs::read_dir(format!("/proc/{}/task", cluster.nodes[0].child.id())).unwrap();
        let names = threads.flatten().flat_map(|thread| fs::read(thread.path().join("comm")));
        names.filter(|name| name.starts_with(b"segment_updater")).count()
    };
    assert_eq!(writers(), 0);
    for _ in 0..2 {
        cluster.fill("books.jsonl", books(300));
        assert!(writers() < 20, "{}", writers());
        until("the writers have ended", || writers() == 0);
        assert_eq!(cluster.sources().len(), 300);
    }
}

#[test]
fn messages_stay_short_however_many_shards_are_missing() {
    let cluster = Cluster::start(&["--shards 0 --of 65536"]);
    let partial = cluster.search("--allow-partial", "*");
    assert_eq!(partial.found().1["missing_shards"].as_array().unwrap().len(), 65_535);
    let plain = wait(cluster.command("search --allow-partial", "*").spawn().unwrap());
    let load = cluster.load("", &cluster.file("a.txt", "a"));
    for ran in [plain, cluster.search("", "*"), load, cluster.verify()] {
        assert!(ran.err.contains("65519 more"), "{ran:?}");
        assert!(ran.err.len() + ran.out.len() < 4000, "{ran:?}");
    }
}

#[test]
fn a_byte_order_mark_hides_no_certificate_and_no_key() {
    let folder = tempfile::tempdir().unwrap();
    let write_marked = |name: &str, sections: &[String]| {
        let marked = sections.iter().map(|section| format!("\u{feff}{section}"));
        fs::write(folder.path().join(name), String::from_iter(marked)).unwrap();
        folder.path().join(name).display().to_string()
    };
    let [ours, other] = [(); 2].map(|()| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    });
    let key = KeyPair::generate().unwrap();
    let own = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &ours);
    let options = format!(
        "--shards 0 --of 1 --tls-cert {} --tls-key {}",
        write_marked("own.pem", &[own.unwrap().pem()]),
        write_marked("own.key", &[key.serialize_pem()])
    );
    let node = serve(&folder.path().join("data"), &options);
    for bundle in [[ours.pem(), other.pem()], [other.pem(), ours.pem()]] {
        let ran = run("stats --tls-ca", &[&write_marked("ca.pem", &bundle), &node.address]);
        assert_eq!(ran.code, Some(0), "{ran:?}");
    }
}
