//! tonic's generated code: as it comes, as its experts would set it up, and over shardwire.

use std::io;

use socket2::SockRef;
use tokio::net::TcpListener;
use tonic::codec::CompressionEncoding;

use super::Stack;
use crate::job::Setup;

/// The generated types of the two differ, so the code that they share is a macro.
macro_rules! stack {
    ($module:ident, $generated:literal, batch_bytes: $batch_bytes:expr, over: $transport:ty) => {
        #[allow(clippy::useless_conversion, reason = "the fields are `Bytes` in one stack only")]
        pub mod $module {
            use anyhow::Result;
            use bytes::Bytes;
            use futures_util::FutureExt;
            use futures_util::stream::{self, BoxStream, StreamExt};
            use tonic::service::Routes;
            use tonic::{Request, Response, Status, Streaming};

            use self::generated::node_client::NodeClient;
            use self::generated::node_server::{Node, NodeServer};
            use self::generated::{Batch, Blob, FetchRequest, Stored};
            use crate::corpus;
            use crate::job::{Consumer, Fetch, Peer, REPLY, REQUEST, Setup};
            use crate::stacks::transports::{self, Transport};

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

                async fn upload(
                    &self,
                    request: Request<Streaming<Blob>>,
                ) -> Result<Response<Stored>, Status> {
                    let (mut chunks, mut bytes) = (request.into_inner(), 0);
                    while let Some(chunk) = chunks.message().await? {
                        bytes += chunk.data.len() as u64;
                    }
                    Ok(Response::new(Stored { bytes }))
                }
            }

            pub async fn serve(setup: Setup) -> Result<()> {
                let codec = super::codec(setup.stack);
                let node =
                    codec.into_iter().fold(NodeServer::new(Service), NodeServer::send_compressed);
                <$transport>::serve(super::listen(setup)?, Routes::new(node)).await
            }

            #[derive(Clone)]
            pub struct Connection(NodeClient<<$transport as Transport>::Channel>);

            impl Peer for Connection {
                type Prepared = FetchRequest;

                async fn connect(address: &str, count: usize, setup: Setup) -> Result<Vec<Self>> {
                    let channels = <$transport>::connect(address, count, setup).await?;
                    let (clients, codec) =
                        (channels.into_iter().map(NodeClient::new), super::codec(setup.stack));
                    let accept =
                        |client| codec.into_iter().fold(client, NodeClient::accept_compressed);
                    Ok(clients.map(accept).map(Self).collect())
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

                fn upload(
                    &mut self,
                    chunks: &'static [Bytes],
                ) -> impl Future<Output = Result<usize>> + Send {
                    let blob = |index: usize| Blob { data: chunks[index].clone().into() };
                    // Boxed, since the compiler cannot otherwise prove that the future is `Send`.
                    let call = self.0.upload(stream::iter(0..chunks.len()).map(blob)).boxed();
                    async { Ok(call.await?.into_inner().bytes as usize) }
                }
            }
        }
    };
}

stack!(plain, "/bench.rs", batch_bytes: 0, over: transports::Http2<false>);
stack!(tuned, "/tuned/bench.rs", batch_bytes: 256 << 10, over: transports::Http2<true>);
stack!(bridged, "/tuned/bench.rs", batch_bytes: 256 << 10, over: transports::Bridge);

fn codec(stack: Stack) -> Option<CompressionEncoding> {
    match stack {
        Stack::TonicGzip => Some(CompressionEncoding::Gzip),
        Stack::TonicZstd => Some(CompressionEncoding::Zstd),
        _ => None,
    }
}

fn listen(setup: Setup) -> io::Result<TcpListener> {
    let listener = setup.link.listen_once()?;
    if setup.stack == Stack::TonicLowat {
        SockRef::from(&listener).set_tcp_notsent_lowat(128 << 10)?;
    }
    Ok(listener)
}
