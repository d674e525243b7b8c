//! A server's description, and the check that a change breaks no released peer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::pending;
use std::panic::catch_unwind;

use shardwire::schema::{BreakingChange, Description};
use shardwire::search::DataNode;
use shardwire::wire::AppVersion;
use shardwire::{Action, Bytes, Code, Config, DESCRIBE, Message, Server, StreamAction};

use crate::support::cluster::Toy;
use crate::support::*;

const SECOND: AppVersion = AppVersion::new(2);

fn taking<Request: Message>(versions: [u32; 2]) -> Description {
    let config =
        Config::default().app_versions(AppVersion::new(versions[0])..=AppVersion::new(versions[1]));
    Server::builder(config).handle(Action::<Request, ()>::new("put"), |_, _| pending()).describe()
}

/// The changes from a release that spoke version 1, to a server that speaks 1 and 2.
fn changes<Old: Message, New: Message>() -> Vec<BreakingChange> {
    let released = Description::from_json(&taking::<Old>([1, 1]).to_json()).unwrap();
    taking::<New>([1, 2]).breaking_changes(&released)
}

#[track_caller]
fn assert_found(changes: Vec<BreakingChange>, starts: &[&str]) {
    assert_eq!(changes.len(), starts.len(), "{changes:#?}");
    changes
        .iter()
        .zip(starts)
        .for_each(|(change, start)| assert!(change.to_string().starts_with(start), "{change}"));
}

#[derive(Message)]
struct Range {
    from: i64,
    to: i64,
}

#[derive(Message)]
enum Filter {
    Live,
    Within { range: Box<Range> },
    Not(Box<Filter>),
}

#[test]
fn a_reordered_field_is_found_although_its_type_is_the_same() {
    #[derive(Message)]
    struct New {
        to: i64,
        from: i64,
    }
    assert_found(changes::<Range, New>(), &["New was reordered from (from, to) to (to, from)"]);
}

#[test]
fn a_retyped_field_is_found_however_deep_it_lies() {
    #[derive(Message)]
    struct New {
        from: u64,
        to: i64,
    }
    assert_found(
        changes::<Vec<BTreeMap<u8, Option<Range>>>, Vec<BTreeMap<u8, Option<New>>>>(),
        &["New::from was retyped: released peers have i64 where it has u64"],
    );
    assert_found(changes::<u32, u64>(), &["the request of \"put\" was retyped"]);
    assert_found(changes::<[u16; 2], [u16; 3]>(), &["the request of \"put\" was retyped"]);
    assert_found(changes::<Range, Filter>(), &["the request of \"put\" was retyped"]);
}

#[test]
fn a_removed_field_and_a_new_one_without_a_version_are_found() {
    #[derive(Message)]
    struct Less {
        from: i64,
    }
    #[derive(Message)]
    struct Early {
        from: i64,
        #[since(AppVersion::FIRST)]
        to: i64,
    }
    assert_found(changes::<Range, Less>(), &["Less::to was removed"]);
    assert_found(
        changes::<Less, Range>(),
        &["Range::to is new, but exists at application version 1"],
    );
    assert_found(changes::<Less, Early>(), &["Early::to is new"]);
}

#[test]
fn a_renumbered_variant_and_a_new_one_without_a_version_are_found() {
    #[derive(Message)]
    enum New {
        Live,
        Gone,
        #[number(3)]
        Within {
            range: Range,
        },
        #[number(2)]
        Not(Box<New>),
    }
    assert_found(
        changes::<Filter, New>(),
        &["New::Gone is new", "New::Within was renumbered from 1 to 3"],
    );
}

#[derive(Message)]
struct Versioned {
    #[since(SECOND)]
    step: u32,
    from: i64,
    #[until(SECOND)]
    to: i64,
}

#[test]
fn what_versions_make_safe_is_accepted_and_so_is_what_leaves_the_bytes_alone() {
    #[derive(Message)]
    enum More {
        Live,
        Within {
            range: Versioned,
        },
        Not(Box<More>),
        #[since(SECOND)]
        Gone,
    }
    #[derive(Message)]
    struct Id(usize);
    #[derive(Message)]
    struct Level(u8);
    assert_found(changes::<(Vec<u8>, [u8; 2]), (Vec<Level>, [Level; 2])>(), &[]);
    assert_found(changes::<Filter, More>(), &[]);
    assert_found(changes::<(u64, Bytes, BTreeMap<u8, u8>), (Id, Vec<u8>, HashMap<u8, u8>)>(), &[]);
}

#[test]
fn a_version_that_was_released_is_closed_and_one_that_is_no_longer_spoken_is_free() {
    #[derive(Message)]
    struct Later {
        #[since(SECOND)]
        step: u32,
        from: i64,
        #[since(SECOND)]
        limit: u32,
    }
    // The release could be set to speak version 2, although it was recorded without.
    let released = taking::<Versioned>([1, 1]);
    assert_found(
        taking::<Later>([1, 2]).breaking_changes(&released),
        &["Later::limit is new", "Later::to was removed"],
    );
    let released = taking::<Versioned>([1, 2]);
    assert_found(taking::<Later>([2, 2]).breaking_changes(&released), &["Later::limit is new"]);
    assert_found(
        taking::<Versioned>([3, 3]).breaking_changes(&released),
        &["the application versions were 1 to 2"],
    );
}

#[test]
fn an_action_that_is_gone_or_of_another_kind_is_found() {
    let (released, server) = (taking::<()>([1, 1]), || Server::builder(Config::default()));
    assert_found(server().describe().breaking_changes(&released), &["the action \"put\" is gone"]);
    let stream = server().handle_stream(StreamAction::<(), ()>::new("put"), |_, _, _| pending());
    assert_found(
        stream.describe().breaking_changes(&released),
        &["the action \"put\" was changed from call to stream"],
    );
}

#[test]
fn the_one_line_fails_with_the_changes_or_with_what_is_wrong_with_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("released.json");
    let failure = |description: Description| {
        let panic = catch_unwind(|| description.assert_compatible(&path)).err()?;
        Some(*panic.downcast::<String>().unwrap())
    };
    assert!(failure(taking::<i64>([1, 1])).unwrap().contains("SHARDWIRE_RECORD=1"));
    let saved =
        format!("\u{feff}{}\r\n\r\n", taking::<i64>([1, 1]).to_json().replace('\n', "\r\n"));
    std::fs::write(&path, &saved).unwrap();
    assert_eq!(failure(taking::<i64>([1, 2])), None);
    assert!(failure(taking::<u64>([1, 1])).unwrap().contains("have i64 where it has u64"));
    std::fs::write(&path, saved.replace("\"format\": 1", "\"format\": 2")).unwrap();
    assert!(failure(taking::<i64>([1, 1])).unwrap().contains("has format 2"));
    std::fs::write(&path, saved.replace("\"i64\"", "{\"named\": \"Lost\"}")).unwrap();
    assert!(failure(taking::<i64>([1, 1])).unwrap().contains("lacks its type \"Lost\""));
}

#[test]
fn types_of_one_name_stay_apart() {
    mod other {
        #[derive(shardwire::Message)]
        pub struct Range(pub u8);
    }
    let text = taking::<(Range, other::Range, Range)>([1, 1]).to_string();
    assert!(text.contains("request: tuple(Range, Range#2, Range)"), "{text}");
    assert!(text.contains("struct Range#2\n  0: u8"), "{text}");
}

/// DSC-1, DSC-2
#[tokio::test(start_paused = true)]
async fn a_server_that_chooses_to_serves_all_its_actions_with_the_applications_nested_types() {
    let link = Link::simulated(service(Config::default()), Config::default());
    assert_eq!(link.node.call(DESCRIBE, ()).await.unwrap_err().code(), Code::UNKNOWN_ACTION);

    let server = Server::builder(Config::default()).serve_description();
    let link = Link::simulated(DataNode::new(Toy::default()).register(server), Config::default());
    let served = link.node.call(DESCRIBE, ()).await.unwrap().into_inner();
    assert_eq!(served, link.server.describe());
    let text = served.to_string();
    for part in [
        "stream shardwire/fetch\n",
        "query: nested(Numbers)",
        "  fails_at_the_end: bool",
        "1 Failed: Failure [since transport 2]",
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    link.finish().await;
}

#[test]
fn a_change_to_how_keys_sort_is_found_in_keys_alone() {
    #[derive(Message, PartialEq, Eq, PartialOrd, Ord)]
    enum Old {
        Write,
        Read { id: u8 },
    }
    #[derive(Message, PartialEq, Eq, PartialOrd, Ord)]
    enum New {
        #[number(1)]
        Read {
            id: u8,
            #[since(SECOND)]
            #[ignorable]
            zone: u8,
        },
        #[number(0)]
        Write,
    }
    assert_found(changes::<BTreeMap<u8, Old>, BTreeMap<u8, New>>(), &[]);
    assert_found(
        changes::<BTreeSet<Old>, BTreeSet<New>>(),
        &["New has its variants in another order", "New::Read::zone is ignorable in a map's key"],
    );
    assert_found(changes::<BTreeSet<New>, BTreeSet<New>>(), &[]);
}

#[test]
fn a_new_action_that_takes_names_from_a_released_prefix_must_keep_its_types() {
    let old = || {
        Server::builder(Config::default())
            .handle(Action::<i64, ()>::prefix("kv/"), |_, _| pending())
    };
    let new = old().handle(Action::<u64, ()>::prefix("kv/user/"), |_, _| pending());
    assert_found(
        new.describe().breaking_changes(&old().describe()),
        &["the request of \"kv/user/\" was retyped"],
    );
}

/// As do the types of two versions of one crate.
#[test]
fn types_of_one_rust_path_stay_apart() {
    let first = {
        #[derive(Message)]
        struct Request(i64);
        Server::builder(Config::default()).handle(Action::<Request, ()>::new("a"), |_, _| pending())
    };
    let both = {
        #[derive(Message)]
        struct Request(String);
        first.handle(Action::<Request, ()>::new("b"), |_, _| pending())
    };
    let text = both.describe().to_string();
    assert!(text.contains("string"), "{text}");
}
