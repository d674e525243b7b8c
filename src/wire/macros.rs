//! The macro that declares a message once.

/// Declares structs and enums that can be sent, with the versions of each field and variant.
///
/// The encoder and the decoder follow from the declaration. Fields are written in the order in
/// which they stand, without names or tags, so **never reorder, retype or delete one** that a
/// running node may know. Add and retire them by version instead:
///
/// | attribute | meaning |
/// | --- | --- |
/// | `#[since(VERSION)]` | exists from that version on |
/// | `#[until(VERSION)]` | exists below that version |
/// | `#[ignorable]` | for a field: may be left out silently where it does not exist |
///
/// They follow the doc comment, in that order. A version is an
/// [`AppVersion`](crate::wire::AppVersion) constant. Where a field does not exist it decodes as
/// its `Default`, and sending any other value is an error unless it is ignorable, so its type
/// needs `Default` and `PartialEq`. A variant has a number and at most one value.
///
/// ```
/// use shardwire::wire::{self, AppVersion, Version, Versions};
///
/// const FILTERS: AppVersion = AppVersion::new(2);
///
/// shardwire::message! {
///     #[derive(Debug, PartialEq)]
///     pub struct Lookup {
///         pub key: String,
///         /// An old node that skipped the filter would give a wrong answer.
///         #[since(FILTERS)]
///         pub filter: Option<Filter>,
///         /// Only a hint.
///         #[since(FILTERS)]
///         #[ignorable]
///         pub prefer_cache: bool,
///     }
///
///     #[derive(Debug, PartialEq)]
///     pub enum Filter {
///         0 => Live,
///         1 => NewerThan(u64),
///     }
/// }
///
/// let old = Versions::new(Version::LATEST, AppVersion::FIRST);
/// let mut lookup = Lookup { key: "k".into(), filter: None, prefer_cache: true };
/// assert_eq!(wire::to_bytes(&lookup, old)?, &b"\x01k"[..]);
/// lookup.filter = Some(Filter::Live);
/// assert!(wire::to_bytes(&lookup, old).is_err());
/// # Ok::<(), wire::EncodeError>(())
/// ```
///
/// Nothing on the wire says which declaration wrote a message, so two that differ at one version
/// may read each other wrongly. Keep each released version's bytes as a test, as above.
///
/// A transport version will not do, since it moves with this crate and not with the application:
///
/// ```compile_fail,E0277
/// shardwire::message! {
///     struct Lookup { #[since(shardwire::wire::Version::LATEST)] limit: u32 }
/// }
/// ```
///
/// Nor will a field that exists at no version, or an ignorable one that exists at all of them:
///
/// ```compile_fail,E0080
/// # const FILTERS: shardwire::wire::AppVersion = shardwire::wire::AppVersion::new(2);
/// shardwire::message! {
///     struct Lookup { #[since(FILTERS)] #[until(FILTERS)] limit: u32 }
/// }
/// ```
///
/// ```compile_fail
/// shardwire::message! {
///     struct Lookup { #[ignorable] limit: u32 }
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
    (struct [$($meta:tt)*] [$vis:vis] $name:ident [$($param:ident)*] $(
        $(#[doc = $doc:literal])*
        $(#[since($since:expr)])?
        $(#[until($until:expr)])?
        // A repetition can only be expanded by way of a variable, which here never matches.
        $(#[ignorable $($ignorable:lifetime)?])?
        $field_vis:vis $field:ident: $type:ty
    ),* $(,)?) => {
        $($meta)*
        $vis struct $name<$($param),*> {
            $($(#[doc = $doc])* $field_vis $field: $type,)*
        }

        $($crate::__message!(@check $name $field [$($since)?] [$($until)?]
            [$(ignorable $($ignorable)?)?]);)*

        #[allow(unused_variables, unused_labels)]
        impl<$($param: $crate::wire::Encode),*> $crate::wire::Encode for $name<$($param),*> {
            fn encode(
                &self,
                writer: &mut $crate::wire::Writer,
            ) -> ::core::result::Result<(), $crate::wire::EncodeError> {
                $('field: {
                    let ignorable = $crate::__message!(@given $(ignorable $($ignorable)?)?);
                    let place = $crate::__message!(@place $name $field);
                    $(if !$crate::__message!(@reached $since, writer) {
                        break 'field writer.omit(&self.$field, ignorable, place)?;
                    })?
                    $(if $crate::__message!(@reached $until, writer) {
                        break 'field writer.omit(&self.$field, ignorable, place)?;
                    })?
                    $crate::wire::Encode::encode(&self.$field, writer)?;
                })*
                ::core::result::Result::Ok(())
            }
        }

        #[allow(unused_variables, unused_labels)]
        impl<$($param: $crate::wire::Decode),*> $crate::wire::Decode for $name<$($param),*> {
            fn decode(
                reader: &mut $crate::wire::Reader<'_>,
            ) -> ::core::result::Result<Self, $crate::wire::DecodeError> {
                ::core::result::Result::Ok(Self {$(
                    $field: 'field: {
                        $(if !$crate::__message!(@reached $since, reader) {
                            break 'field ::core::default::Default::default();
                        })?
                        $(if $crate::__message!(@reached $until, reader) {
                            break 'field ::core::default::Default::default();
                        })?
                        $crate::__message!(@decode $type, reader, $name $field)
                    },
                )*})
            }

            fn schema() -> $crate::wire::schema::Schema {
                $crate::wire::schema::Schema::Struct(::core::stringify!($name), || ::std::vec![$(
                    $crate::__message!(@member $field [] [$type] [$($since)?] [$($until)?]
                        [$(ignorable $($ignorable)?)?] [$($doc)*])
                ),*])
            }
        }
    };

    (enum [$($meta:tt)*] [$vis:vis] $name:ident [$($param:ident)*] $(
        $(#[doc = $doc:literal])*
        $(#[since($since:expr)])?
        $(#[until($until:expr)])?
        $tag:literal => $variant:ident $(($type:ty))?
    ),+ $(,)?) => {
        $($meta)*
        $vis enum $name<$($param),*> {
            $($(#[doc = $doc])* $variant $(($type))?,)+
        }

        $($crate::__message!(@check $name $variant [$($since)?] [$($until)?] []);)+

        // Two variants with one number do not compile.
        const _: () = {
            #[allow(dead_code, clippy::enum_variant_names)]
            enum Numbers { $($variant = $tag,)+ }
        };

        #[allow(unused_variables)]
        impl<$($param: $crate::wire::Encode),*> $crate::wire::Encode for $name<$($param),*> {
            fn encode(
                &self,
                writer: &mut $crate::wire::Writer,
            ) -> ::core::result::Result<(), $crate::wire::EncodeError> {
                match self {$(
                    Self::$variant $(($crate::__message!(@bind value $type)))? => {
                        if !$crate::__message!(@exists [$($since)?] [$($until)?] writer) {
                            let place = $crate::__message!(@place $name $variant);
                            let error = $crate::wire::EncodeError::absent(place, writer.versions());
                            return ::core::result::Result::Err(error);
                        }
                        <u32 as $crate::wire::Encode>::encode(&$tag, writer)?;
                        $(<$type as $crate::wire::Encode>::encode(value, writer)?;)?
                    }
                )+}
                ::core::result::Result::Ok(())
            }
        }

        impl<$($param: $crate::wire::Decode),*> $crate::wire::Decode for $name<$($param),*> {
            fn decode(
                reader: &mut $crate::wire::Reader<'_>,
            ) -> ::core::result::Result<Self, $crate::wire::DecodeError> {
                match <u32 as $crate::wire::Decode>::decode(reader)? {
                    $($tag if $crate::__message!(@exists [$($since)?] [$($until)?] reader) => {
                        ::core::result::Result::Ok(Self::$variant $((
                            $crate::__message!(@decode $type, reader, $name $variant)
                        ))?)
                    })+
                    tag => ::core::result::Result::Err(
                        $crate::wire::DecodeError::unknown_variant(tag, ::core::stringify!($name)),
                    ),
                }
            }

            fn schema() -> $crate::wire::schema::Schema {
                $crate::wire::schema::Schema::Enum(::core::stringify!($name), || ::std::vec![$(
                    $crate::__message!(@member $variant [$tag] [$($type)?] [$($since)?]
                        [$($until)?] [] [$($doc)*])
                ),+])
            }
        }
    };

    (@member $member:ident [$($tag:literal)?] [$($type:ty)?] [$($since:expr)?] [$($until:expr)?]
        [$($ignorable:tt)?] [$($doc:literal)*]) => {
        $crate::wire::schema::Member {
            name: ::core::stringify!($member),
            tag: $crate::__message!(@option $($tag)?),
            schema: $crate::__message!(@option $(<$type as $crate::wire::Decode>::schema())?),
            since: $crate::__message!(@option $($crate::wire::schema::Threshold::from($since))?),
            until: $crate::__message!(@option $($crate::wire::schema::Threshold::from($until))?),
            ignorable: $crate::__message!(@given $($ignorable)?),
            doc: ::core::concat!($($doc),*),
        }
    };
    (@check $name:ident $member:ident [] [] [ignorable]) => {
        ::core::compile_error!(::core::concat!(
            ::core::stringify!($name), "::", ::core::stringify!($member),
            " exists at every version; give it #[since] or #[until], or remove #[ignorable]",
        ));
    };
    (@check $name:ident $member:ident [$since:expr] [$until:expr] $ignorable:tt) => {
        const _: () = ::core::assert!($since.get() < $until.get(), ::core::concat!(
            ::core::stringify!($name), "::", ::core::stringify!($member),
            " exists at no version; #[since] must be below #[until]",
        ));
    };
    (@check $($fine:tt)*) => {};
    (@decode $type:ty, $reader:ident, $name:ident $member:ident) => {
        <$type as $crate::wire::Decode>::decode($reader)
            .map_err(|error| error.within($crate::__message!(@place $name $member)))?
    };
    (@exists [$($since:expr)?] [$($until:expr)?] $io:ident) => {
        true $(&& $crate::__message!(@reached $since, $io))?
            $(&& !$crate::__message!(@reached $until, $io))?
    };
    (@reached $version:expr, $io:ident) => {
        $crate::wire::schema::Threshold::from($version).reached($io.versions())
    };
    (@place $name:ident $member:ident) => {
        ::core::concat!(::core::stringify!($name), "::", ::core::stringify!($member))
    };
    (@bind $binding:ident $type:ty) => { $binding };
    (@given) => { false };
    (@given $token:tt) => { true };
    (@option) => { ::core::option::Option::None };
    (@option $value:expr) => { ::core::option::Option::Some($value) };
}
