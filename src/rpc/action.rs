//! Actions: the name and the types that a caller and a handler share.

use std::fmt;
use std::marker::PhantomData;

use crate::breaker::{Admission, Priority};
use crate::wire::{Decode, Encode};

/// A type that can be a request, a chunk or a reply: one that [derives it](macro@crate::Message),
/// or is listed in [`wire`](crate::wire).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a shardwire message",
    note = "add `#[derive(shardwire::Message)]` to it, or send it as `Prost<{Self}>` or `Json<{Self}>`"
)]
pub trait Message: Encode + Decode + Send + Sync + 'static {}

impl<T: Encode + Decode + Send + Sync + 'static> Message for T {}

/// All that an action says of itself, but for its types.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Declaration {
    pub name: &'static str,
    is_essential: bool,
    pub priority: Priority,
    /// Whether the listener sends chunks, and whether the caller does.
    pub is_stream: bool,
    pub is_upload: bool,
    pub answer_bytes: usize,
    pub is_prefix: bool,
    pub runs_to_end: bool,
}

impl Declaration {
    pub(super) fn admission(&self) -> Admission {
        Admission::of(self.is_essential, self.priority)
    }
}

/// A call with a single reply.
///
/// Names that begin with `shardwire/` are kept for the built-in actions, now and later. So
/// are such names of headers.
///
/// ```
/// const LENGTH: shardwire::Action<String, u64> = shardwire::Action::new("text/length");
/// ```
pub struct Action<Request, Reply> {
    declaration: Declaration,
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Action<Request, Reply> {
    /// The action with this name.
    pub const fn new(name: &'static str) -> Self {
        let declaration = Declaration {
            name,
            is_essential: false,
            priority: Priority::Normal,
            is_stream: false,
            is_upload: false,
            answer_bytes: 0,
            is_prefix: false,
            runs_to_end: false,
        };
        Self { declaration, types: PhantomData }
    }

    /// The actions whose names begin with `prefix`, for names that are known only at run time.
    ///
    /// Its handler gets the calls that no whole name and no longer prefix has, but never one that
    /// begins with `shardwire/`. It reads the name from [`CallContext::name`](crate::CallContext::name),
    /// and should fail with [`Code::UNKNOWN_ACTION`](crate::Code::UNKNOWN_ACTION) for one that it
    /// does not know. A caller gives the name with [`Call::named`](crate::Call::named).
    ///
    /// ```
    /// # use shardwire::{Action, Failure, Remote};
    /// const COUNT: Action<(), u64> = Action::prefix("count/");
    ///
    /// async fn count(node: &Remote, table: &str) -> Result<u64, Failure> {
    ///     Ok(*node.call(COUNT, ()).named(format!("count/{table}")).await?)
    /// }
    /// ```
    pub const fn prefix(prefix: &'static str) -> Self {
        let mut action = Self::new(prefix);
        action.declaration.is_prefix = true;
        action
    }

    /// Does not cancel a handler that has started when its caller gives up, times out or is lost. Use it
    /// for writes.
    ///
    /// The call stays charged until then, and [`Server::drain`](crate::Server::drain) waits for it.
    /// Its context still says that it [is cancelled](crate::CallContext::is_cancelled).
    #[must_use]
    pub const fn runs_to_end(mut self) -> Self {
        self.declaration.runs_to_end = true;
        self
    }

    /// Lets the action pass at a full budget, if its request and reply have at most 4 KiB each.
    ///
    /// The allowance for this is small. Keep it for quick calls that free memory or report on it.
    #[must_use]
    pub const fn essential(mut self) -> Self {
        self.declaration.is_essential = true;
        self
    }

    /// Says how the action's calls share a link and a budget with others.
    ///
    /// ```
    /// use shardwire::{Action, Bytes, Priority};
    ///
    /// const APPEND: Action<Bytes, u64> = Action::new("raft/append").priority(Priority::Urgent);
    /// ```
    #[must_use]
    pub const fn priority(mut self, priority: Priority) -> Self {
        self.declaration.priority = priority;
        self
    }

    /// Has each call wait, before its handler starts, until the server's send budget has room for a
    /// reply of `bytes`. Without this, the server goes by the action's latest replies, and knows
    /// nothing until the first has been made.
    #[must_use]
    pub const fn large_answers(mut self, bytes: usize) -> Self {
        self.declaration.answer_bytes = bytes;
        self
    }

    /// The name on the wire.
    pub const fn name(&self) -> &'static str {
        self.declaration.name
    }

    pub(crate) fn declaration(&self) -> Declaration {
        self.declaration
    }
}

/// A call that is answered by any number of chunks and then a reply, as fast as the caller reads.
///
/// It needs [`Version::STREAMS`](crate::wire::Version::STREAMS) on both nodes.
///
/// ```
/// const LINES: shardwire::StreamAction<String, String> = shardwire::StreamAction::new("file/lines");
/// ```
pub struct StreamAction<Request, Chunk, Reply = ()> {
    action: Action<Request, (Chunk, Reply)>,
}

/// A call whose caller sends any number of chunks, as fast as the handler reads, and gets a reply.
///
/// It needs [`Version::UPLOADS`](crate::wire::Version::UPLOADS) on both nodes.
///
/// ```
/// use shardwire::{Bytes, UploadAction};
///
/// /// Takes a file's name and then its bytes, and replies with their number.
/// const PUT: UploadAction<String, Bytes, u64> = UploadAction::new("file/put");
/// ```
pub struct UploadAction<Request, Chunk, Reply = ()> {
    action: Action<Request, (Chunk, Reply)>,
}

/// A call in which both ends send chunks: `Sent` by the caller, and `Answer` by the handler, which
/// ends with a reply.
///
/// It needs [`Version::UPLOADS`](crate::wire::Version::UPLOADS) on both nodes.
///
/// ```
/// use shardwire::{Bytes, DuplexAction};
///
/// /// Takes a shard's number and then its batches, and acknowledges each with its position.
/// const REPLICATE: DuplexAction<u32, Bytes, u64> = DuplexAction::new("shard/replicate");
/// ```
pub struct DuplexAction<Request, Sent, Answer, Reply = ()> {
    action: Action<Request, (Sent, Answer, Reply)>,
}

macro_rules! actions_with_chunks {
    ($($name:ident<$($param:ident),+> { is_stream: $stream:literal, is_upload: $upload:literal })+) => {$(
        impl<$($param),+> $name<$($param),+> {
            /// The action with this name.
            pub const fn new(name: &'static str) -> Self {
                Self { action: Action::new(name) }
            }

            /// Like [`Action::prefix`].
            pub const fn prefix(prefix: &'static str) -> Self {
                Self { action: Action::prefix(prefix) }
            }

            /// Like [`Action::runs_to_end`]. Sending and reading chunks fail once the caller has gone.
            #[must_use]
            pub const fn runs_to_end(self) -> Self {
                Self { action: self.action.runs_to_end() }
            }

            /// Like [`Action::large_answers`], for each message that the handler sends.
            #[must_use]
            pub const fn large_answers(self, bytes: usize) -> Self {
                Self { action: self.action.large_answers(bytes) }
            }

            /// Like [`Action::priority`], for every message of the call.
            #[must_use]
            pub const fn priority(self, priority: Priority) -> Self {
                Self { action: self.action.priority(priority) }
            }

            /// The name on the wire.
            pub const fn name(&self) -> &'static str {
                self.action.name()
            }

            pub(crate) fn declaration(&self) -> Declaration {
                Declaration { is_stream: $stream, is_upload: $upload, ..self.action.declaration }
            }
        }
    )+};
}

actions_with_chunks! {
    StreamAction<Request, Chunk, Reply> { is_stream: true, is_upload: false }
    UploadAction<Request, Chunk, Reply> { is_stream: false, is_upload: true }
    DuplexAction<Request, Sent, Answer, Reply> { is_stream: true, is_upload: true }
}

// By hand, because deriving would ask the same of the message types.
macro_rules! copy_and_debug {
    ($($name:ident<$($param:ident),+>),+) => {$(
        impl<$($param),+> Clone for $name<$($param),+> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<$($param),+> Copy for $name<$($param),+> {}

        impl<$($param),+> fmt::Debug for $name<$($param),+> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.name()).finish()
            }
        }
    )+};
}

copy_and_debug!(Action<Request, Reply>, StreamAction<Request, Chunk, Reply>, UploadAction<Request, Chunk, Reply>, DuplexAction<Request, Sent, Answer, Reply>);
