//! Actions: the name and the types that a caller and a handler share.

use std::fmt;
use std::marker::PhantomData;

use crate::breaker::Admission;
use crate::wire::{Decode, Encode};

/// A type that can be a request, a chunk or a reply: anything from [`message!`](crate::message),
/// [`Bytes`](bytes::Bytes) for bodies that prost or serde made, and the types listed in
/// [`wire`](crate::wire).
pub trait Message: Encode + Decode + Send + Sync + 'static {}

impl<T: Encode + Decode + Send + Sync + 'static> Message for T {}

/// All that an action says of itself, but for its types.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Declaration {
    pub name: &'static str,
    pub admission: Admission,
    pub is_stream: bool,
    pub answer_bytes: usize,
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
        let declaration =
            Declaration { name, admission: Admission::Ordinary, is_stream: false, answer_bytes: 0 };
        Self { declaration, types: PhantomData }
    }

    /// Lets the action pass at a full budget, if its request and reply have at most 4 KiB each.
    ///
    /// The allowance for this is small. Keep it for quick calls that free memory or report on it.
    #[must_use]
    pub const fn essential(mut self) -> Self {
        self.declaration.admission = Admission::Essential;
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

impl<Request, Chunk, Reply> StreamAction<Request, Chunk, Reply> {
    /// The action with this name.
    pub const fn new(name: &'static str) -> Self {
        Self { action: Action::new(name) }
    }

    /// Like [`Action::large_answers`], for each chunk.
    #[must_use]
    pub const fn large_answers(self, bytes: usize) -> Self {
        Self { action: self.action.large_answers(bytes) }
    }

    /// The name on the wire.
    pub const fn name(&self) -> &'static str {
        self.action.name()
    }

    pub(crate) fn declaration(&self) -> Declaration {
        Declaration { is_stream: true, ..self.action.declaration }
    }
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

copy_and_debug!(Action<Request, Reply>, StreamAction<Request, Chunk, Reply>);
