//! Token auth on every action, W3C trace context across two hops, and a Prometheus page.
//!
//! A user calls a coordinator, which searches a data node. The three concerns are the first three
//! functions, and the handlers know of none of them.

use std::collections::HashMap;
use std::error::Error;
use std::net::{SocketAddr, TcpListener};

use metrics_exporter_prometheus::PrometheusBuilder;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use shardwire::search::{
    Blocking, BlockingEngine, DataNode, Query, Search, Shard, ShardQuery, ShardResult, Total,
    Wanted,
};
use shardwire::{
    Action, Bytes, CallContext, Client, ClientBuilder, Code, Config, Failure, Message, Server,
    ServerBuilder,
};
use subtle::ConstantTimeEq;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tracing::{Instrument, Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

pub fn guarded_server(config: Config, token: &'static str) -> ServerBuilder {
    Server::builder(config.export_metrics()).intercept(move |call| {
        let given = call.header("authorization").unwrap_or_default();
        if !bool::from(given.as_bytes().ct_eq(token.as_bytes())) {
            return Err(Failure::permanent(Code::DENIED, "give the cluster's token"));
        }
        let found = |name: &str| Some((name.to_owned(), call.header(name)?.to_owned()));
        let trace: HashMap<_, _> =
            ["traceparent", "tracestate"].into_iter().filter_map(found).collect();
        let span = info_span!("call", otel.name = call.action());
        span.set_parent(TraceContextPropagator::new().extract(&trace)).ok();
        call.instrument(span);
        Ok(())
    })
}

pub fn trusted_client(config: Config, token: &'static str) -> ClientBuilder {
    Client::builder(config.export_metrics()).intercept(move |call| {
        let mut trace = HashMap::new();
        TraceContextPropagator::new().inject_context(&Span::current().context(), &mut trace);
        trace.into_iter().for_each(|(name, value)| call.add_header(name, value));
        call.add_header("authorization", token);
        Ok(())
    })
}

fn start_telemetry(page: SocketAddr) -> Result<(), Box<dyn Error>> {
    // A real node gives the provider an exporter.
    let tracer = SdkTracerProvider::builder().build().tracer("production");
    tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer)).init();
    Ok(PrometheusBuilder::new().with_http_listener(page).install()?)
}

/// Gives the id of the trace that the data node saw.
const FIND: Action<(), String> = Action::new("find");

#[derive(Message, Debug)]
pub struct Anything;

impl Query for Anything {
    type Reducer = ();
    type FetchOptions = ();
}

/// Its one hit has the current trace's id as its own.
#[derive(Debug)]
pub struct Traces;

impl BlockingEngine for Traces {
    type Query = Anything;
    type Context = ();

    fn query(&self, shard: &ShardQuery<Anything>) -> Result<ShardResult<Anything>, Failure> {
        let mut result = ShardResult::new(shard, Total::exact(1));
        result.push([], trace_of(&Span::current()));
        Ok(result)
    }

    fn fetch(&self, _: &Wanted<'_, Anything>) -> Result<Option<Bytes>, Failure> {
        Ok(None)
    }
}

fn trace_of(span: &Span) -> String {
    span.context().span().span_context().trace_id().to_string()
}

async fn find(
    (client, node): (Client, SocketAddr),
    (): (),
    _: CallContext,
) -> Result<String, Failure> {
    let searched = Search::new(&client, Anything, [Shard::new(0, [node])]).size(1).await;
    let results = searched.map_err(|error| Failure::temporary(error.code(), error))?;
    Ok(results.hits().map(|hit| hit.doc().escape_ascii().to_string()).collect())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    const TOKEN: &str = "Bearer an-example";
    let page = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    start_telemetry(page)?;

    let data = guarded_server(Config::default().node("data"), TOKEN);
    let data = DataNode::new(Blocking::new(Traces)).register(data).build()?;
    let config = Config::default().node("coordinator");
    let state = (trusted_client(config.clone(), TOKEN).build()?, data.listen("127.0.0.1:0").await?);
    let coordinator = guarded_server(config, TOKEN).with_state(state).handle(FIND, find).build()?;
    let address = coordinator.listen("127.0.0.1:0").await?;

    let user = trusted_client(Config::default().node("user"), TOKEN).build()?.remote(address);
    let span = info_span!("request");
    let seen = user.call(FIND, ()).into_future().instrument(span.clone()).await?;
    assert_eq!(*seen, trace_of(&span));
    assert_ne!(*seen, trace_of(&Span::none()));
    println!("trace {seen} reached the data node");

    let stranger = Client::new(Config::default())?.remote(address);
    let refusal = stranger.call(FIND, ()).await.expect_err("it has no token");
    println!("a stranger is told: {refusal}");

    let (mut socket, mut text) = (tokio::net::TcpStream::connect(page).await?, String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    socket.read_to_string(&mut text).await?;
    let counts = Vec::from_iter(text.lines().filter(|line| line.contains("call_duration_count")));
    assert!(counts.iter().any(|line| line.contains("shardwire/query")));
    println!(
        "http://{page}/metrics has, among {} lines:\n{}",
        text.lines().count(),
        counts.join("\n")
    );
    Ok(())
}
