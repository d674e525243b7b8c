//! tonic, as it comes and as its experts would set it up.

const MIB: u32 = 1 << 20;

/// The generated types of the two differ, so the code that they share is a macro.
macro_rules! stack {
    ($module:ident, $generated:literal, batch_bytes: $batch_bytes:expr, tuned: $tuned:literal) => {
        #[allow(clippy::useless_conversion, reason = "the fields are `Bytes` in one stack only")]
        pub mod $module {
            use anyhow::Result;
            use bytes::Bytes;
            use futures_util::stream::{self, BoxStream, StreamExt};
            use tokio::net::TcpListener;
            use tonic::transport::server::TcpIncoming;
            use tonic::transport::{Channel, Endpoint, Server};
            use tonic::{Request, Response, Status};

            use self::generated::node_client::NodeClient;
            use self::generated::node_server::{Node, NodeServer};
            use self::generated::{Batch, Blob, FetchRequest};
            use super::MIB;
            use crate::corpus;
            use crate::job::{Consumer, Fetch, Peer, REPLY, REQUEST};

            mod generated {
                include!(concat!(env!("OUT_DIR"), $generated));
            }

            struct Service;

            #[tonic::async_trait]
            impl Node for Service {
                type FetchStream = BoxStream<'static, Result<Batch, Status>>;

                async fn call(&self, _: Request<Blob>) -> Result<Response<Blob>, Status> {
                    Ok(Response::new(Blob { data: Bytes::from_static(REPLY).into() }))
                }

                async fn fetch(
                    &self,
                    request: Request<FetchRequest>,
                ) -> Result<Response<Self::FetchStream>, Status> {
                    let FetchRequest { hits, hit_bytes, batch_bytes } = request.into_inner();
                    let corpus = corpus::get(hits as usize, hit_bytes as usize);
                    let batches = corpus.hits.chunks((batch_bytes / hit_bytes).max(1) as usize);
                    let batch = |hits: &[Bytes]| {
                        Ok(Batch { hits: hits.iter().map(|hit| hit.clone().into()).collect() })
                    };
                    Ok(Response::new(stream::iter(batches).map(batch).boxed()))
                }
            }

            pub async fn serve(listener: TcpListener) -> Result<()> {
                let mut server = Server::builder();
                if $tuned {
                    server = server
                        .initial_stream_window_size(MIB)
                        .initial_connection_window_size(4 * MIB)
                        .max_frame_size(MIB);
                }
                // This is tonic's default too, which it applies only to listeners of its own.
                let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
                Ok(server
                    .add_service(NodeServer::new(Service))
                    .serve_with_incoming(incoming)
                    .await?)
            }

            #[derive(Clone)]
            pub struct Connection(NodeClient<Channel>);

            impl Peer for Connection {
                type Prepared = FetchRequest;

                async fn connect(address: &str, count: usize, fetch: Fetch) -> Result<Vec<Self>> {
                    let mut endpoint = Endpoint::from_shared(format!("http://{address}"))?;
                    if $tuned {
                        let window = fetch.window_bytes.map_or(MIB, |bytes| bytes as u32);
                        endpoint = endpoint
                            .tcp_nodelay(true)
                            .initial_stream_window_size(window)
                            .initial_connection_window_size(4 * window)
                            .max_frame_size(MIB);
                    }
                    let mut connections = Vec::new();
                    for _ in 0..count {
                        connections.push(Self(NodeClient::new(endpoint.connect().await?)));
                    }
                    Ok(connections)
                }

                async fn call(&mut self) -> Result<usize> {
                    let request = Blob { data: Bytes::from_static(REQUEST).into() };
                    Ok(self.0.call(request).await?.into_inner().data.len())
                }

                async fn prepare(&mut self, fetch: Fetch) -> Result<FetchRequest> {
                    Ok(FetchRequest {
                        hits: fetch.hits as u32,
                        hit_bytes: fetch.hit_bytes as u32,
                        batch_bytes: $batch_bytes,
                    })
                }

                async fn fetch(
                    &mut self,
                    request: &FetchRequest,
                    consumer: &mut Consumer,
                ) -> Result<()> {
                    let mut batches = self.0.fetch(*request).await?.into_inner();
                    while let Some(batch) = batches.message().await? {
                        for hit in batch.hits {
                            if consumer.take(1, hit.len()) {
                                consumer.pause().await;
                            }
                        }
                    }
                    Ok(())
                }
            }
        }
    };
}

stack!(plain, "/bench.rs", batch_bytes: 0, tuned: false);
stack!(tuned, "/tuned/bench.rs", batch_bytes: 256 << 10, tuned: true);
