//! The body of `Decode::schema`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;

use crate::declaration::{Declaration, Field, Life, Shape, Variant, threshold};
use crate::option;

pub fn body(declaration: &Declaration) -> TokenStream {
    let (kind, members) = match &declaration.shape {
        Shape::Struct(fields) => (quote!(Struct), Vec::from_iter(fields.iter().map(field))),
        Shape::Enum(variants) => (quote!(Enum), variants.iter().map(variant).collect()),
    };
    quote! {
        __wire::schema::Schema::#kind(
            ::core::any::type_name::<Self>(),
            || ::std::vec![#(#members),*],
            ::core::concat!(::core::file!(), ":", ::core::line!(), ":", ::core::column!()),
        )
    }
}

fn field(field: &Field) -> TokenStream {
    member(&field.life, None, Some(schema_of(field)))
}

fn variant(variant: &Variant) -> TokenStream {
    let fields = variant.fields.iter().map(field);
    let value = match variant.sole_value() {
        Some(value) => Some(schema_of(value)),
        None if variant.fields.is_empty() => None,
        None => Some(quote!(__wire::schema::Schema::Fields(::std::vec![#(#fields),*]))),
    };
    member(&variant.life, Some(variant.number), value)
}

fn schema_of(Field { ty, .. }: &Field) -> TokenStream {
    quote_spanned!(ty.span()=> <#ty as __wire::Decode>::schema())
}

fn member(life: &Life, number: Option<u32>, schema: Option<TokenStream>) -> TokenStream {
    let Life { name, since, until, is_ignorable, docs, .. } = life;
    let [since, until] = [since, until].map(|version| option(version.as_ref().map(threshold)));
    let (number, schema) = (option(number), option(schema));
    quote! {
        __wire::schema::Member {
            name: #name,
            tag: #number,
            schema: #schema,
            since: #since,
            until: #until,
            ignorable: #is_ignorable,
            doc: ::core::concat!(#(#docs),*),
        }
    }
}
