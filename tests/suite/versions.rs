//! Old and new nodes together.

use shardwire::search::{SearchError, Total};
use shardwire::wire::{AppVersion, Version};
use shardwire::{Action, Code, Config, Server, message};

use crate::support::cluster::{Cluster, Numbers, pinned, read};
use crate::support::*;

/// CON-2, QRY-4, FET-7
#[tokio::test(start_paused = true)]
async fn every_pair_of_versions_gives_the_same_results_and_the_same_failure() {
    for coordinator in 1..=5 {
        for nodes in [[1; 3], [2; 3], [3; 3], [4; 3], [5; 3], [1, 2, 3], [4, 3, 1], [5, 4, 2]] {
            let cluster = Cluster::simulated(&nodes, pinned(coordinator)).await;
            let results = cluster.search(1000).skip(17).size(900).await.unwrap();
            assert_eq!(results.total(), Total::exact(1000));
            assert!(results.aggregation().values().eq(&[167, 167, 167, 167, 166, 166]));
            let sizes = [3000, 0, 200, 3000, 5];
            assert_eq!(
                read(results.fetch(sizes.into()), &sizes).await.unwrap(),
                Vec::from_iter(17..917)
            );
            drop(results);
            for (index, version) in nodes.into_iter().enumerate() {
                let agreed = cluster.client.remote(index).versions().unwrap();
                assert_eq!(agreed.transport().get(), version.min(coordinator));
            }
            cluster.assert_no_contexts().await;

            cluster.recorder.take_records();
            let query = Numbers { documents: 1000, max_buckets: 1, ..Numbers::default() };
            let error = cluster.search_for(query, 2).allow_partial(true).await.unwrap_err();
            let SearchError::Reduction { node: Some(_), failure, .. } = error else {
                panic!("{error:?}")
            };
            assert_eq!(
                (failure.code(), failure.message()),
                (Code::REDUCTION_FAILED, "too many buckets")
            );
            let records = cluster.recorder.take_records();
            let carried =
                records.iter().filter(|record| record.fields()["reduction"]["Failed"].is_object());
            assert_eq!(
                carried.count(),
                nodes.iter().filter(|&&version| version.min(coordinator) >= 2).count()
            );
            cluster.finish().await;
        }
    }
}

const LIMITS: AppVersion = AppVersion::new(2);

message! {
    #[derive(Debug, PartialEq)]
    struct Old {
        key: String,
    }

    #[derive(Clone, Debug, Default, PartialEq)]
    struct New {
        key: String,
        #[since(LIMITS)]
        limit: Option<u32>,
        #[since(LIMITS)]
        #[ignorable]
        hint: u32,
    }
}

/// ENC-4, ENC-5
#[tokio::test]
async fn a_message_that_gains_a_field_works_between_old_and_new_in_both_directions() {
    const OLD: Action<Old, Old> = Action::new("lookup");
    const NEW: Action<New, New> = Action::new("lookup");
    let new = || Config::default().app_versions(AppVersion::FIRST..=LIMITS);
    let new_server = || {
        Server::builder(new())
            .handle(NEW, |request, _| async move { Ok(New { hint: 7, ..request }) })
    };
    let old_server =
        Server::builder(Config::default()).handle(OLD, |request, _| async { Ok(request) });
    let plain = New { key: "k".into(), ..New::default() };
    let limited = New { limit: Some(5), hint: 7, ..plain.clone() };

    let link = Link::tcp(new_server(), Config::default()).await;
    assert_eq!(link.node.call(OLD, Old { key: "k".into() }).await.unwrap().key, "k");
    link.finish().await;

    let mut link = Link::tcp(old_server, new()).await;
    assert_eq!(*link.node.call(NEW, New { hint: 9, ..plain.clone() }).await.unwrap(), plain);
    let failure = link.node.call(NEW, limited.clone()).await.unwrap_err();
    assert!(failure.never_ran(), "{failure}");
    assert!(failure.message().starts_with("New::limit does not exist"), "{failure}");

    // The same client, once that node is upgraded.
    link.server.drain(std::time::Duration::from_secs(30)).await;
    link.server = new_server().build().unwrap();
    link.server.listen(link.node.address()).await.unwrap();
    assert_eq!(*link.node.call(NEW, limited.clone()).await.unwrap(), limited);
    link.finish().await;
}

/// CON-3
#[tokio::test]
async fn nodes_that_cannot_talk_name_both_values() {
    let application = |version| {
        Config::default().app_versions(AppVersion::new(version)..=AppVersion::new(version + 1))
    };
    let cases = [
        (
            Config::default().cluster("red"),
            Config::default().cluster("blue"),
            ["\"red\"", "\"blue\""],
        ),
        (
            pinned(2),
            Config::default().min_version(Version::STREAMS),
            ["1 to 2", "transport versions 3 to 5"],
        ),
        (application(7), application(4), ["7 to 8", "application versions 4 to 5"]),
    ];
    for (listener, caller, values) in cases {
        let log = Log::default();
        let writer = log.clone();
        let _logging = tracing::subscriber::set_default(
            tracing_subscriber::fmt().with_writer(move || writer.clone()).finish(),
        );
        let link = Link::tcp(service(listener), caller).await;
        let failure = link.node.call(BYTES, 1).await.unwrap_err();
        assert_eq!(failure.code(), Code::INCOMPATIBLE);
        assert!(failure.never_ran());
        assert!(!failure.is_temporary());
        link.finish().await;
        let logged = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
        assert!(
            values.iter().all(|value| failure.message().contains(value) && logged.contains(value)),
            "{failure}\n{logged}"
        );
    }
}

#[derive(Clone, Default)]
struct Log(std::sync::Arc<std::sync::Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_stream_to_an_old_node_says_which_version_it_needs() {
    let link = Link::tcp(service(pinned(2)), Config::default()).await;
    let failure = link.node.stream(CHUNKS, vec![1]).await.unwrap_err();
    assert_eq!(failure.code(), Code::UNSUPPORTED);
    assert!(failure.message().contains("needs transport version 3"));
    assert_eq!(link.node.call(BYTES, 5).wait_for_room(KIB).await.unwrap().len(), 5);
    link.finish().await;
}
