//! The body of `Encode::encode`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;

use crate::declaration::{Declaration, Field, Life, Shape, Variant};
use crate::local;

pub fn body(declaration: &Declaration) -> TokenStream {
    let arms = match &declaration.shape {
        Shape::Struct(fields) => vec![arm(quote!(Self), TokenStream::new(), fields)],
        Shape::Enum(variants) => variants.iter().map(variant_arm).collect(),
    };
    quote! {
        match self { #(#arms)* }
        ::core::result::Result::Ok(())
    }
}

fn variant_arm(Variant { ident, number, fields, life }: &Variant) -> TokenStream {
    let (writer, place) = (local("writer"), &life.place);
    let guard = life.condition(&writer).map(|exists| {
        quote! {
            if !(#exists) {
                let error = __wire::EncodeError::absent(#place, #writer.versions());
                return ::core::result::Result::Err(error);
            }
        }
    });
    let opening = quote! {
        #guard
        __wire::Encode::encode(&#number, #writer)?;
    };
    arm(quote!(Self::#ident), opening, fields)
}

fn arm(path: TokenStream, opening: TokenStream, fields: &[Field]) -> TokenStream {
    let members = fields.iter().map(|field| &field.member);
    let values = Vec::from_iter((0..fields.len()).map(|index| local(&format!("field{index}"))));
    let steps = fields.iter().zip(&values).map(|(field, value)| write(field, value));
    quote! {
        #path { #(#members: #values),* } => {
            #opening
            #(#steps)*
        }
    }
}

fn write(Field { ty, life, .. }: &Field, value: &syn::Ident) -> TokenStream {
    let (writer, Life { place, is_ignorable, .. }) = (local("writer"), life);
    let write = quote_spanned!(ty.span()=> <#ty as __wire::Encode>::encode(#value, #writer)?;);
    let Some(exists) = life.condition(&writer) else { return write };
    let omit = quote_spanned!(ty.span()=> #writer.omit::<#ty>(#value, #is_ignorable, #place)?;);
    quote!(if #exists { #write } else { #omit })
}
