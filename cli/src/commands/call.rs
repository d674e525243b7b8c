//! `shardwire call`.

use anyhow::{Context, Result};
use futures_util::future::ready;
use futures_util::{Stream, TryStreamExt, stream};
use serde_json::Value;
use shardwire::breaker::Breaker;
use shardwire::inspect::{DescribedAction, DescribedMessage};
use shardwire::wire::{Raw, Versions};
use shardwire::{Action, Code, DuplexAction, Failure, StreamAction, Streaming, UploadAction};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};

use super::describe;
use crate::arguments::Call;
use crate::output;

pub async fn run(call: Call) -> Result<()> {
    let json: Value = call
        .request
        .parse()
        .context("the request is not JSON; quote a string twice, as in '\"text\"'")?;
    let client = describe::client_for(&call.target)?;
    let node = client.remote(&call.target.node);
    let description = describe::ask(&node).await?;
    let action = DescribedAction::find(&description, &call.action).with_context(|| {
        let known = Vec::from_iter(description.action_names()).join(", ");
        format!("{} has no action {:?}; it has {known}", node.address(), call.action)
    })?;
    let versions = node.connect().await?.versions();
    let request = action.request.encode(&json, versions).context("the request does not fit")?;
    let printer = Printer { versions, budget: client.budget() };
    match (action.caller_chunk, action.handler_chunk) {
        (None, None) => {
            let reply = call.apply(node.call(Action::<_, Raw>::prefix(""), request)).await?;
            printer.print(action.reply, &reply)?;
        }
        (None, Some(chunk)) => {
            let answers = call.apply(node.stream(StreamAction::prefix(""), request)).await?;
            printer.print_all(chunk, action.reply, answers).await?;
        }
        (Some(sent), None) => {
            let action_type = UploadAction::<_, _, Raw>::prefix("");
            let mut upload = call.apply(node.upload(action_type, request)).await?;
            upload.send_all(read_chunks(sent, versions)).await?;
            printer.print(action.reply, &*upload.finish().await?)?;
        }
        (Some(sent), Some(chunk)) => {
            let (mut sink, answers) =
                call.apply(node.duplex(DuplexAction::prefix(""), request)).await?;
            let sending = async move {
                // Its failure is the call's, which the answers end with.
                if sink.send_all(read_chunks(sent, versions)).await.is_ok() {
                    sink.end();
                }
            };
            tokio::join!(sending, printer.print_all(chunk, action.reply, answers)).1?;
        }
    }
    client.close().await;
    Ok(())
}

impl Call {
    fn apply<A>(&self, call: shardwire::Call<A, Raw>) -> shardwire::Call<A, Raw> {
        let call = call.named(self.action.as_str());
        self.timeout.into_iter().fold(call, shardwire::Call::timeout)
    }
}

/// One for each line of standard input that is not empty.
fn read_chunks(
    chunk: DescribedMessage<'_>,
    versions: Versions,
) -> impl Stream<Item = Result<Raw, Failure>> {
    let lines = stream::try_unfold(BufReader::new(stdin()).lines(), async |mut lines| {
        let line = lines.next_line().await.map_err(|error| {
            let message = format_args!("cannot read standard input as lines of UTF-8: {error}");
            Failure::permanent(Code::INVALID_REQUEST, message)
        })?;
        Ok::<_, Failure>(line.map(|line| (line, lines)))
    });
    let mut number = 0;
    lines.try_filter_map(move |line| {
        number += 1;
        let text = Some(line.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty());
        let encode = |text: &str| anyhow::Ok(chunk.encode(&text.parse()?, versions)?);
        ready(text.map(encode).transpose().map_err(|error| {
            let message = format_args!("line {number} of the input does not fit: {error}");
            Failure::permanent(Code::INVALID_REQUEST, message)
        }))
    })
}

struct Printer<'a> {
    versions: Versions,
    budget: &'a Breaker,
}

impl Printer<'_> {
    fn print(&self, described: DescribedMessage<'_>, message: &Raw) -> Result<()> {
        let json = described.decode(message, self.versions, self.budget);
        Ok(output::json_line(&*json.context("an answer cannot be shown")?)?)
    }

    async fn print_all(
        &self,
        chunk: DescribedMessage<'_>,
        reply: DescribedMessage<'_>,
        mut answers: Streaming<Raw, Raw>,
    ) -> Result<()> {
        while let Some(answer) = answers.try_next().await? {
            self.print(chunk, &answer)?;
        }
        let last = answers.reply().await?;
        if reply.is_unit() { Ok(()) } else { self.print(reply, &last) }
    }
}
