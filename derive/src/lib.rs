//! `#[derive(Message)]`. shardwire exports and documents it, and its `message!` expands to it.

mod declaration;
mod decode;
mod encode;
mod schema;

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Ident, WherePredicate, parse_macro_input, parse_quote};

use crate::declaration::{Declaration, Field, Life};

#[proc_macro_derive(Message, attributes(since, until, ignorable, number, message))]
pub fn derive_message(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    let expanded = Declaration::parse(&input).map(|declaration| expand(&declaration));
    expanded.unwrap_or_else(syn::Error::into_compile_error).into()
}

fn expand(declaration: &Declaration) -> TokenStream {
    let (writer, reader, library) =
        (local("writer"), local("reader"), &declaration.options.library);
    let checks = declaration.lives().map(check_it_exists);
    let (encode_header, encode) = (header(declaration, quote!(Encode)), encode::body(declaration));
    let (decode_header, decode) = (header(declaration, quote!(Decode)), decode::body(declaration));
    let schema = schema::body(declaration);
    quote! {
        const _: () = {
            use #library::wire as __wire;

            #(#checks)*

            #encode_header {
                fn encode(
                    &self,
                    #writer: &mut __wire::Writer,
                ) -> ::core::result::Result<(), __wire::EncodeError> {
                    #encode
                }
            }

            #decode_header {
                fn decode(
                    #reader: &mut __wire::Reader<'_>,
                ) -> ::core::result::Result<Self, __wire::DecodeError> {
                    #decode
                }

                fn schema() -> __wire::schema::Schema {
                    #schema
                }
            }
        };
    }
}

/// The start of an `impl` of `name`, which asks the same of every type parameter, unless the
/// declaration has bounds of its own.
fn header(declaration: &Declaration, name: TokenStream) -> TokenStream {
    let mut generics = declaration.generics.clone();
    let parameters = Vec::from_iter(generics.type_params().map(|it| it.ident.clone()));
    let conditions = &mut generics.make_where_clause().predicates;
    match &declaration.options.bounds {
        Some(bounds) => conditions.extend(bounds.iter().cloned()),
        None => conditions.extend(
            parameters
                .iter()
                .map(|parameter| -> WherePredicate { parse_quote!(#parameter: __wire::#name) }),
        ),
    }
    for Field { ty, life, .. } in declaration.fields() {
        if !life.is_endless() && mentions(ty.to_token_stream(), &parameters) {
            conditions.push(parse_quote!(#ty: __wire::schema::Omissible));
        }
    }
    let (parameters, arguments, conditions) = generics.split_for_impl();
    let ident = &declaration.ident;
    quote! {
        #[automatically_derived]
        #[allow(unused_variables)]
        impl #parameters __wire::#name for #ident #arguments #conditions
    }
}

fn mentions(tokens: TokenStream, names: &[Ident]) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => names.contains(&ident),
        TokenTree::Group(group) => mentions(group.stream(), names),
        TokenTree::Punct(_) | TokenTree::Literal(_) => false,
    })
}

/// Versions are constants, so only the compiler can compare them.
fn check_it_exists(life: &Life) -> TokenStream {
    let (Some(since), Some(until)) = (&life.since, &life.until) else { return TokenStream::new() };
    let message = format!("{} exists at no version; #[since] must be below #[until]", life.place);
    quote_spanned! {until.span()=>
        const _: () = ::core::assert!((#since).get() < (#until).get(), #message);
    }
}

/// A variable that the user's own names cannot collide with.
fn local(name: &str) -> Ident {
    Ident::new(&format!("__{name}"), Span::mixed_site())
}

fn option(value: Option<impl ToTokens>) -> TokenStream {
    match value {
        Some(value) => quote!(::core::option::Option::Some(#value)),
        None => quote!(::core::option::Option::None),
    }
}
