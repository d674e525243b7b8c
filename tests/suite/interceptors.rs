//! Interceptors, on both sides of every call.

#[allow(dead_code, reason = "its `main` is run as an example")]
#[path = "../../examples/production.rs"]
mod production;

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::TryStreamExt;
use shardwire::bulk::BULK;
use shardwire::inspect::DescribedAction;
use shardwire::replica::CHECKPOINT;
use shardwire::search::{Blocking, DataNode, Search, Shard};
use shardwire::wire::Raw;
use shardwire::{Action, Code, Config, DuplexAction, Failure, Server, StreamAction, UploadAction};
use tracing::{Instrument, Span, info_span};

use crate::support::cluster::{Numbers, Toy, run};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn no_action_gets_past_the_examples_auth() {
    let server = production::guarded_server(Config::default(), "right")
        .serve_description()
        .handle(BULK, |_, _| pending())
        .handle(CHECKPOINT, |_, _| pending())
        .handle_upload(PUT, |_, _, _| pending())
        .handle_duplex(DuplexAction::<(), (), ()>::prefix("any/"), |_, _, _, _| pending());
    let server = DataNode::new(Blocking::new(production::Traces)).register(server);
    let link = Link::simulated(server, Config::default());
    let (description, built_in) = (link.server.describe(), &shardwire::internals::BUILT_IN_ACTIONS);
    assert!(
        built_in.action_names().all(|name| description.action_names().any(|served| served == name))
    );

    for (name, token) in
        description.action_names().flat_map(|name| ["", "wrong", "right!"].map(|it| (name, it)))
    {
        let (action, node) = (DescribedAction::find(&description, name).unwrap(), &link.node);
        macro_rules! send {
            ($kind:ident, $action:ty) => {{
                let call = node.$kind(<$action>::prefix(""), Raw::default()).named(name);
                if token.is_empty() {
                    call.await
                } else {
                    call.header("authorization", token).await
                }
            }};
        }
        let refusal = match (action.caller_chunk, action.handler_chunk) {
            (None, None) => send!(call, Action<Raw, Raw>).err(),
            (None, Some(_)) => {
                send!(stream, StreamAction<Raw, Raw>).unwrap().try_next().await.err()
            }
            (Some(_), None) => send!(upload, UploadAction<Raw, Raw>).err(),
            (Some(_), Some(_)) => send!(duplex, DuplexAction<Raw, Raw, Raw>).err(),
        };
        let refusal = refusal.unwrap_or_else(|| panic!("{name} was answered"));
        assert_eq!((refusal.code(), refusal.never_ran()), (Code::DENIED, true), "{name}");
    }
    let unknown = link.node.call(ECHO, bytes(1)).await.unwrap_err();
    assert_eq!(
        unknown.code(),
        Code::DENIED,
        "a stranger learns nothing of which actions there are"
    );
    link.node.call(shardwire::HEALTH, ()).header("authorization", "right").await.unwrap();
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn both_sides_see_all_of_a_searchs_calls() {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let noted = seen.clone();
    let server = Server::builder(Config::default()).intercept(move |call| {
        assert_eq!(call.header("sent-as"), Some(call.action()));
        noted.lock().unwrap().insert(call.action());
        Ok(())
    });
    let link = Link::hooked(DataNode::new(Toy::default()).register(server), |client| {
        client.intercept(|call| {
            assert_eq!(call.address(), "server");
            call.add_header("sent-as", "replaced");
            call.remove_header("sent-as");
            call.add_header("sent-as", call.name().to_owned());
            Ok(())
        })
    });
    let search = || {
        let query = Numbers { documents: 5, shards: 1, ..Numbers::default() };
        Search::new(&link.client, query, [Shard::new(0, ["server"])]).size(5)
    };
    run(search(), &[1]).await.unwrap();
    let kept = search().await.unwrap();
    tokio::time::sleep(Duration::from_secs(15)).await;
    drop(kept);
    assert_eq!(link.client.stats().calls_failed_total, 0);
    link.finish().await;
    let expected = ["shardwire/fetch", "shardwire/query", "shardwire/release", "shardwire/renew"];
    assert_eq!(*seen.lock().unwrap(), expected.into());
}

#[tokio::test(start_paused = true)]
async fn values_reach_later_interceptors_the_choice_of_a_budget_the_handler_and_observers() {
    const WHO: Action<(), (u32, String)> = Action::new("who");
    let config = Config::default();
    let budget = shardwire::breaker::Breaker::new(8 * MIB);
    let tenant = budget.child("tenant", MIB);
    let (values, mut observed) = tokio::sync::mpsc::unbounded_channel();
    let server = Server::builder(config.budget(budget))
        .observe(move |call| values.send(call.extension::<u32>().copied()).unwrap())
        .charge_to(move |call| call.extension::<u32>().map(|_| tenant.clone()))
        .intercept(|call| {
            call.insert_extension(1_u32);
            Ok(())
        })
        .intercept(|call| {
            call.insert_extension(call.extension::<u32>().unwrap() + 1);
            Ok(())
        })
        .handle(WHO, async |(), call| {
            Ok((*call.extension().unwrap(), call.budget().stats()[0].path.clone()))
        });
    let link = Link::simulated(server, Config::default());
    let (number, budget) = link.node.call(WHO, ()).await.unwrap().into_inner();
    assert_eq!((number, observed.recv().await), (2, Some(Some(2))));
    assert!(budget.ends_with("tenant"), "{budget}");
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_refusal_comes_before_a_waiting_body_is_sent_and_a_panic_fails_one_call() {
    let server = service(Config::default()).intercept(|call| match call.action() {
        "echo" => Err(Failure::permanent(Code::DENIED, "no")),
        "bytes" => panic!("on purpose"),
        _ => Ok(()),
    });
    let link = Link::simulated(server, Config::default());
    let refusal = link.node.call(ECHO, bytes(MIB)).queue_request().await.unwrap_err();
    assert_eq!(refusal.code(), Code::DENIED);
    assert!(link.to_server().carried_bytes() < 1000);
    let failure = link.node.call(BYTES, 1).await.unwrap_err();
    assert_eq!((failure.code(), failure.never_ran()), (Code::INTERNAL, true));
    link.node.stream(CHUNKS, vec![1]).collect().await.unwrap();
    assert_eq!(link.server.stats().connections_total, 1);
    link.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_clients_interceptor_can_fail_a_call_before_anything_is_dialled() {
    let link = Link::hooked(service(Config::default()), |client| {
        client.intercept(|_| Err(Failure::temporary(Code::DENIED, "the token has expired")))
    });
    let failure = link.node.call(BYTES, 1).await.unwrap_err();
    assert_eq!((failure.code(), failure.never_ran()), (Code::DENIED, true));
    assert_eq!(link.network.connections_total(), 0);
}

#[tokio::test(start_paused = true)]
async fn spans_cover_the_handler_and_every_call_that_a_search_makes_for_its_caller() {
    const SPAN: Action<(), String> = Action::new("span");
    let _subscriber =
        tracing::subscriber::set_default(tracing_subscriber::fmt().with_test_writer().finish());
    let current = || Span::current().metadata().map_or("none", |span| span.name());
    let server = Server::builder(Config::default())
        .intercept(|call| {
            call.instrument(info_span!("served"));
            Ok(())
        })
        .handle(SPAN, move |(), _| async move {
            settle().await;
            Ok(current().to_owned())
        });
    let server = DataNode::new(Toy::default()).register(server);
    let (spans, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let link = Link::hooked(server, |client| {
        client.intercept(move |call| {
            spans.send((call.name().to_owned(), current())).unwrap();
            Ok(())
        })
    });
    link.network.node("other").serve(&link.server);
    let query = Numbers { documents: 4, shards: 2, ..Numbers::default() };
    let search =
        Search::new(&link.client, query, [Shard::new(0, ["server"]), Shard::new(1, ["other"])]);
    run(search.size(4), &[1]).instrument(info_span!("asked")).await.unwrap();
    let calls =
        std::iter::from_fn(|| seen.try_recv().ok()).filter(|(name, _)| name != "shardwire/release");
    assert_eq!(Vec::from_iter(calls.map(|(_, span)| span)), ["asked"; 4]);
    assert_eq!(*link.node.call(SPAN, ()).await.unwrap(), "served");
}
