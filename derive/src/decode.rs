//! The body of `Decode::decode`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use crate::declaration::{Declaration, Field, Shape, Variant};
use crate::local;

pub fn body(declaration: &Declaration) -> TokenStream {
    let variants = match &declaration.shape {
        Shape::Struct(fields) => {
            let fields = fields.iter().map(|field| read(field, &field.life.place));
            return quote!(::core::result::Result::Ok(Self { #(#fields),* }));
        }
        Shape::Enum(variants) => variants.iter().map(arm),
    };
    let (reader, number) = (local("reader"), local("number"));
    let name = declaration.ident.unraw().to_string();
    quote! {
        match <::core::primitive::u32 as __wire::Decode>::decode(#reader)? {
            #(#variants)*
            #number => {
                ::core::result::Result::Err(__wire::DecodeError::unknown_variant(#number, #name))
            }
        }
    }
}

fn arm(variant: &Variant) -> TokenStream {
    let Variant { ident, number, fields, life } = variant;
    let guard = life.condition(&local("reader")).map(|exists| quote!(if #exists));
    let fields = match variant.sole_value() {
        Some(field) => vec![read(field, &life.place)],
        None => fields.iter().map(|field| read(field, &field.life.place)).collect(),
    };
    // Without the closure, an unoptimised build would keep every variant's fields in one stack frame.
    quote!(#number #guard => (|| ::core::result::Result::Ok(Self::#ident { #(#fields),* }))(),)
}

fn read(Field { member, ty, life }: &Field, place: &str) -> TokenStream {
    let (reader, error) = (local("reader"), local("error"));
    let decode = quote_spanned!(ty.span()=> <#ty as __wire::Decode>::decode(#reader));
    let value = quote!(#decode.map_err(|#error| #error.within(#place))?);
    let Some(exists) = life.condition(&reader) else { return quote!(#member: #value) };
    let default = quote_spanned!(ty.span()=> <#ty as __wire::schema::Omissible>::omitted());
    quote!(#member: if #exists { #value } else { #default })
}
