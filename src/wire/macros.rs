//! `message!`, the form of a declaration that reads like its table in the specification.

/// Declares several messages at once, with each variant's number before it.
///
/// It adds [`#[derive(Message)]`](macro@crate::Message) to each, so the attributes and the bytes
/// are those of that macro. It takes structs with named fields, and variants with at most one value.
///
/// ```
/// const FILTERS: shardwire::wire::AppVersion = shardwire::wire::AppVersion::new(2);
///
/// shardwire::message! {
///     #[derive(Debug, PartialEq)]
///     pub struct Lookup {
///         pub key: String,
///         #[since(FILTERS)]
///         pub filter: Option<Filter>,
///     }
///
///     #[derive(Debug, PartialEq)]
///     pub enum Filter {
///         0 => Live,
///         1 => NewerThan(u64),
///     }
/// }
/// ```
#[macro_export]
macro_rules! message {
    ($(
        $(#[$meta:meta])*
        $vis:vis $kind:ident $name:ident $(<$($param:ident),+>)? { $($members:tt)* }
    )*) => {$(
        $crate::__message! { $kind [$(#[$meta])*] [$vis] $name [$($($param)+)?] $($members)* }
    )*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __message {
    (struct [$($meta:tt)*] [$vis:vis] $name:ident [$($param:ident)*] $($fields:tt)*) => {
        #[derive($crate::Message)]
        #[message(crate = $crate)]
        $($meta)*
        $vis struct $name<$($param),*> { $($fields)* }
    };

    (enum [$($meta:tt)*] [$vis:vis] $name:ident [$($param:ident)*] $(
        $(#[$($attribute:tt)*])*
        $number:literal => $variant:ident $(($type:ty))?
    ),+ $(,)?) => {
        #[derive($crate::Message)]
        #[message(crate = $crate)]
        $($meta)*
        $vis enum $name<$($param),*> {
            $($(#[$($attribute)*])* #[number($number)] $variant $(($type))?,)+
        }
    };
}
