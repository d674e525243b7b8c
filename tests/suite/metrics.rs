//! What one line exports through the `metrics` crate.

use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use shardwire::{Action, Code, Config, Failure};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn calls_budgets_credit_waits_and_hedges_are_exported_without_a_strangers_labels() {
    const FAIL: Action<u16, ()> = Action::new("fail");
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let config = |name| with_budget(8 * MIB).node(name).export_metrics();
    let server = service(config("s"))
        .handle(FAIL, async |code, _| Err(Failure::permanent(Code::application(code), "no")));
    let link = Link::simulated(server, config("c"));
    link.node.call(BYTES, 10).count_as_hedge().await.unwrap();
    for number in 0..3 {
        link.node.call(FAIL, number).await.unwrap_err();
        link.node.call(FAIL, 0).named(format!("junk-{number}")).await.unwrap_err();
    }
    let unread = link.node.stream(CHUNKS, vec![200 * KIB; 9]).await.unwrap();
    sleep(Duration::from_secs(2)).await;

    let value = |name: &str, labels: &[&str]| {
        let page = recorder.handle().render();
        assert!(!page.contains("junk"), "{page}");
        let is_it = |line: &&str| {
            line.starts_with(&format!("{name}{{")) && labels.iter().all(|it| line.contains(it))
        };
        let line = page.lines().find(is_it).unwrap_or_else(|| panic!("no {name} in {page}"));
        line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()
    };
    let ok = ["rpc_system_name=\"shardwire\"", "rpc_method=\"bytes\"", "status_code=\"OK\""];
    assert_eq!(value("rpc_server_call_duration_count", &ok), 1.0);
    assert_eq!(value("rpc_client_call_duration_count", &[ok[1], "server_address=\"server\""]), 1.0);
    assert_eq!(
        value("rpc_server_call_duration_count", &["\"fail\"", "error_type=\"APPLICATION\""]),
        3.0
    );
    assert_eq!(value("rpc_server_call_duration_count", &["\"_OTHER\"", "\"UNKNOWN_ACTION\""]), 3.0);
    assert_eq!(value("shardwire_server_call_sent_bytes_total", &[ok[1]]), 11.0);
    assert_eq!(value("shardwire_client_hedges_total", &[]), 1.0);
    assert_eq!(value("shardwire_server_credit_waits_total", &[]), 1.0);
    assert_eq!(value("shardwire_server_streams", &[]), 1.0);
    let budget = ["node=\"c\"", "\"receive\""];
    assert_eq!(value("shardwire_budget_used_bytes", &budget), link.client.budget().used() as f64);
    assert_eq!(value("shardwire_budget_limit_bytes", &budget), (8 * MIB) as f64);

    drop(unread);
    link.finish().await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(value("shardwire_client_connections", &[]), 0.0);
    assert_eq!(value("shardwire_client_calls_total", &[]), 8.0);
}

fn budget_gauges(page: &str, name: &str) -> Vec<f64> {
    let is_it = |line: &&str| {
        line.starts_with(&format!("shardwire_budget_{name}{{")) && line.contains("\"receive\"")
    };
    page.lines().filter(is_it).map(|it| it.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn two_budgets_of_one_node_add_up_and_one_that_is_shared_counts_once() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let config = |limit| with_budget(limit).node("a").export_metrics();
    let link = Link::simulated(service(config(8 * MIB)), config(2 * MIB));
    let _sharing = shardwire::Client::new(link.client.config().clone()).unwrap();
    sleep(Duration::from_secs(2)).await;
    let limits = budget_gauges(&recorder.handle().render(), "limit_bytes");
    assert_eq!(limits.iter().sum::<f64>(), (10 * MIB) as f64, "{limits:?}");
}

#[tokio::test(start_paused = true)]
async fn a_dropped_clients_budget_is_not_exported_as_used_for_ever() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let link = Link::simulated(service(Config::default()), Config::default().export_metrics());
    let (reply, budget) = (link.node.call(BYTES, MIB).await.unwrap(), link.client.budget().clone());
    drop(link);
    sleep(Duration::from_secs(2)).await;
    drop(reply);
    sleep(Duration::from_secs(60)).await;
    assert_eq!(budget.used(), 0);
    assert_eq!(budget_gauges(&recorder.handle().render(), "used_bytes"), [0.0]);
}

#[tokio::test(start_paused = true)]
async fn two_children_of_one_name_add_up_whoever_reports_them() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let server = service(with_budget(8 * MIB).export_metrics()).build().unwrap();
    let children = [(); 2].map(|()| server.budget().child("tenant", MIB));
    let client_of =
        |budget| shardwire::Client::new(Config::default().budget(budget).export_metrics());
    let _clients = children.clone().map(|child| client_of(child).unwrap());
    let _held = [children[0].try_reserve(500_000).unwrap(), children[1].try_reserve(1).unwrap()];
    sleep(Duration::from_secs(3)).await;
    let page = recorder.handle().render();
    let is_it = |it: &&str| it.starts_with("shardwire_budget_used_bytes") && it.contains("tenant");
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    assert_eq!(page.lines().filter(is_it).map(value).sum::<f64>(), 500_001.0);
}
