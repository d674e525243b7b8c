//! Actions whose names are known only at run time.

use std::future::pending;
use std::time::Duration;

use shardwire::{Action, Code, Config, Failure, Priority, Server, ServerBuilder};

use crate::support::observed::Observed;
use crate::support::*;

const ANY: Action<(), String> = Action::prefix("");

fn tables(config: Config) -> ServerBuilder {
    let answer = async |(), call: shardwire::CallContext| match call.name().ends_with("missing") {
        true => Err(Failure::permanent(Code::UNKNOWN_ACTION, "no such table")),
        false => Ok(format!("{} for {}", call.action(), call.name())),
    };
    let actions = [Action::prefix("t/a/"), ANY, Action::new("t/a/whole"), Action::prefix("t/")];
    actions
        .into_iter()
        .fold(Server::builder(config), |server, action| server.handle(action, answer))
}

#[tokio::test(start_paused = true)]
async fn the_whole_name_wins_and_then_the_longest_prefix_but_none_for_a_built_in_action() {
    let link = Link::simulated(tables(Config::default()), Config::default());
    for (name, action) in
        [("t/a/whole", "t/a/whole"), ("t/a/wholesome", "t/a/"), ("t/b", "t/"), ("t", "")]
    {
        assert_eq!(
            *link.node.call(ANY, ()).named(name).await.unwrap(),
            format!("{action} for {name}")
        );
    }
    let failure = link.node.call(ANY, ()).named("shardwire/later").await.unwrap_err();
    assert_eq!((failure.code(), failure.never_ran()), (Code::UNKNOWN_ACTION, true));
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_name_becomes_a_label_once_it_was_served_and_only_so_many_do() {
    let observed = Observed::default();
    let server = tables(Config::default().max_prefix_names(2))
        .observe(observed.observer())
        .intercept(|call| {
            call.header("deny").map_or(Ok(()), |_| Err(Failure::permanent(Code::DENIED, "no")))
        });
    let link = Link::simulated(server, Config::default());
    let long = format!("t/{}", "x".repeat(300));
    let calls = [
        ("t/missing", "", "t/"),
        ("t/1", "deny", "t/"),
        ("t/1", "", "t/1"),
        ("t/1", "deny", "t/1"),
        (&long, "", "t/"),
        ("t/2", "", "t/2"),
        ("t/3", "", "t/"),
    ];
    for (name, header, label) in calls {
        link.node.call(ANY, ()).named(name).header(header, "").await.ok();
        assert_eq!(observed.only().await.action, label, "for {name}");
    }
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_priority_by_name_holds_on_both_sides() {
    const WAIT: Action<(), ()> = Action::prefix("wait/");
    let config = || Config::default().max_calls(8).priority_for("t/vote", Priority::Urgent);
    for (caller, listener, passes) in
        [(config(), config(), true), (config(), Config::default().max_calls(8), false)]
    {
        let link = Link::simulated(tables(listener).handle(WAIT, |(), _| pending()), caller);
        let wait = || link.node.call(WAIT, ()).named("wait/long").timeout(Duration::from_secs(5));
        let waiting = Vec::from_iter((0..8).map(|_| tokio::spawn(wait().into_future())));
        settle().await;
        link.node.call(ANY, ()).named("t/other").await.unwrap_err();
        assert_eq!(link.node.call(ANY, ()).named("t/vote").await.is_ok(), passes);
        for call in waiting {
            assert!(call.await.unwrap().unwrap_err().message().contains("timed out"));
        }
        link.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_and_a_header_do_not_keep_their_whole_request_charged() {
    let mut used = Vec::new();
    for action in [Action::<String, ()>::new("t/a"), Action::prefix("t/")] {
        let server = Server::builder(Config::default()).handle(action, |_, _| pending());
        let link = Link::simulated(server, Config::default());
        let _call = tokio::spawn(
            link.node.call(action, "x".repeat(MIB)).named("t/a").header("a", "b").into_future(),
        );
        settle().await;
        used.push(link.server.budget().used());
    }
    assert!(used.iter().all(|bytes| (MIB..MIB + 32 * KIB).contains(bytes)), "{used:?}");
}

#[tokio::test(start_paused = true)]
async fn a_priority_by_name_takes_the_place_of_bulk() {
    let mut codes = Vec::new();
    let plain = Action::<shardwire::Bytes, ()>::new("put");
    for action in [plain, plain.priority(Priority::Bulk)] {
        let config = || with_budget(4 * MIB).priority_for("put", Priority::Normal);
        let server = Server::builder(config()).handle(action, async |_, _| Ok(()));
        let link = Link::simulated(server, config());
        link.node.connect().await.unwrap();
        let budget = link.server.budget();
        let mut all = Vec::from_iter(std::iter::from_fn(|| budget.try_reserve(64 * KIB).ok()));
        all.truncate(all.len() - 8);
        let call = link.node.call(action, bytes(MIB)).timeout(Duration::from_secs(5));
        codes.push(call.await.unwrap_err().code());
    }
    assert_eq!(codes[0], codes[1]);
}
