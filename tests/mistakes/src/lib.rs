//! Mistakes in declarations. The comment behind each gives words that its error must have.

use shardwire::wire::{AppVersion, Version};
use shardwire::{Message, Remote};

const SECOND: AppVersion = AppVersion::new(2);

pub struct Plain;

#[derive(Message)]
pub struct Fine(u8);

#[derive(Message)]
pub struct Holder {
    plain: Plain, //~ `Plain` is not a shardwire message ~ add `#[derive(shardwire::Message)]`
    within: Vec<std::time::Instant>, //~ `Instant` is not a shardwire message
    #[since(SECOND)]
    fine: Fine, //~ needs `Default` and `PartialEq` ~ make the field an `Option`
    #[since(2)] //~ take an `AppVersion`
    by_number: u8,
    #[until(Version::LATEST)] //~ take an `AppVersion`, not `Version`
    by_transport: u8,
}

pub fn call(node: Remote) {
    let action = shardwire::Action::<Plain, ()>::new("plain");
    drop(node.call(action, Plain)); //~ `Plain` is not a shardwire message
}

#[derive(Message)]
pub struct Never {
    #[since(SECOND)]
    #[until(SECOND)] //~ Never::limit exists at no version
    limit: u32,
}

#[derive(Message)]
pub struct Always {
    #[ignorable] //~ Always::limit exists at every version; give it #[since]
    limit: u32,
}

#[derive(Message)]
pub struct Borrowed<'a>(&'a str); //~ a message owns its data

#[derive(Message)]
pub enum Twice {
    One,
    #[number(0)]
    Other, //~ Twice::One has the number 0 already
}

#[derive(Message)]
pub enum Negative {
    One = -1, //~ must be a literal that fits a u32
}

#[derive(Message)]
pub enum Empty {} //~ an enum without variants cannot be sent

#[derive(Message)]
pub struct Numbered {
    #[number(1)] //~ fields go by their order
    first: u8,
}

#[derive(Message)]
#[since(SECOND)] //~ belongs on a field or a variant
pub struct Whole;

shardwire::message! {
    pub struct Older {
        #[since] //~ name an `AppVersion` constant
        limit: u32,
    }
}
