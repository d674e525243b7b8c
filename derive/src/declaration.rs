//! Reads a struct or an enum with its attributes, and refuses what cannot be sent.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{
    Attribute, Data, DeriveInput, Error, Fields, Generics, Ident, LitInt, Member, Meta, Result,
    Token, Type, WherePredicate, parenthesized,
};

pub struct Declaration {
    pub ident: Ident,
    pub generics: Generics,
    pub options: Options,
    pub shape: Shape,
}

/// What `#[message(...)]` says.
pub struct Options {
    /// The path of the shardwire crate.
    pub library: TokenStream,
    pub bounds: Option<Vec<WherePredicate>>,
}

pub enum Shape {
    Struct(Vec<Field>),
    Enum(Vec<Variant>),
}

pub struct Field {
    pub member: Member,
    pub ty: Type,
    pub life: Life,
}

pub struct Variant {
    pub ident: Ident,
    pub number: u32,
    pub fields: Vec<Field>,
    pub life: Life,
}

/// What a field or a variant is called, and the versions at which it exists.
pub struct Life {
    pub name: String,
    /// Its name behind those of what holds it, for errors.
    pub place: String,
    pub since: Option<TokenStream>,
    pub until: Option<TokenStream>,
    pub is_ignorable: bool,
    pub docs: Vec<TokenStream>,
}

impl Declaration {
    pub fn parse(input: &DeriveInput) -> Result<Self> {
        for name in ["since", "until", "ignorable", "number"] {
            refuse(&input.attrs, name, "belongs on a field or a variant; move it there")?;
        }
        if let Some(lifetime) = input.generics.lifetimes().next() {
            let message = "a message owns its data; use `String`, `Vec` or `Bytes`, not a borrow";
            return Err(Error::new_spanned(lifetime, message));
        }
        let name = input.ident.unraw().to_string();
        let shape = match &input.data {
            Data::Struct(data) => Shape::Struct(parse_fields(&name, &data.fields)?),
            Data::Enum(data) if data.variants.is_empty() => {
                let message = "an enum without variants cannot be sent; add one, or send `()`";
                return Err(Error::new_spanned(&input.ident, message));
            }
            Data::Enum(data) => Shape::Enum(parse_variants(&name, &data.variants)?),
            Data::Union(data) => {
                let message = "a union cannot be a message; use an enum";
                return Err(Error::new_spanned(data.union_token, message));
            }
        };
        let (ident, generics) = (input.ident.clone(), input.generics.clone());
        Ok(Self { ident, generics, options: parse_options(&input.attrs)?, shape })
    }

    /// Its own, or those of all its variants.
    pub fn fields(&self) -> Vec<&Field> {
        match &self.shape {
            Shape::Struct(fields) => fields.iter().collect(),
            Shape::Enum(variants) => variants.iter().flat_map(|variant| &variant.fields).collect(),
        }
    }

    /// Those of all fields and variants.
    pub fn lives(&self) -> impl Iterator<Item = &Life> {
        let variants = if let Shape::Enum(variants) = &self.shape { &variants[..] } else { &[] };
        let fields = self.fields().into_iter().map(|field| &field.life);
        fields.chain(variants.iter().map(|variant| &variant.life))
    }
}

impl Variant {
    /// The field of a variant such as `Name(T)`, which is described as that `T` alone.
    pub fn sole_value(&self) -> Option<&Field> {
        match &self.fields[..] {
            [field @ Field { member: Member::Unnamed(_), life, .. }] if life.is_endless() => {
                Some(field)
            }
            _ => None,
        }
    }
}

impl Life {
    /// A test of whether it exists at the versions of a reader or a writer, unless it always does.
    pub fn condition(&self, io: &Ident) -> Option<TokenStream> {
        let reached = |version| {
            let threshold = threshold(version);
            quote!(#threshold.reached(#io.versions()))
        };
        match (self.since.as_ref().map(reached), self.until.as_ref().map(reached)) {
            (Some(since), Some(until)) => Some(quote!(#since && !#until)),
            (None, Some(until)) => Some(quote!(!#until)),
            (since, None) => since,
        }
    }

    pub fn is_endless(&self) -> bool {
        self.since.is_none() && self.until.is_none()
    }

    fn parse(holder: &str, name: String, attributes: &[Attribute]) -> Result<Self> {
        refuse(attributes, "message", "belongs on the type; here, write #[since(VERSION)]")?;
        let version = |name| find(attributes, name)?.map(parse_version).transpose();
        let ignorable = find(attributes, "ignorable")?;
        let docs = attributes.iter().filter_map(|attribute| match &attribute.meta {
            Meta::NameValue(doc) if doc.path.is_ident("doc") => Some(doc.value.to_token_stream()),
            _ => None,
        });
        let life = Self {
            place: format!("{holder}::{name}"),
            name,
            since: version("since")?,
            until: version("until")?,
            is_ignorable: ignorable.is_some(),
            docs: docs.collect(),
        };
        match ignorable {
            Some(attribute) if !matches!(attribute.meta, Meta::Path(_)) => {
                Err(Error::new_spanned(attribute, "write #[ignorable], with nothing more"))
            }
            Some(attribute) if life.is_endless() => {
                let advice = "give it #[since] or #[until], or remove #[ignorable]";
                let message = format!("{} exists at every version; {advice}", life.place);
                Err(Error::new_spanned(attribute, message))
            }
            _ => Ok(life),
        }
    }
}

/// Has the version's own span, so that an error about its type points at it.
pub fn threshold(version: &TokenStream) -> TokenStream {
    quote_spanned!(version.span()=> __wire::schema::Threshold::of(#version))
}

fn parse_fields(holder: &str, fields: &Fields) -> Result<Vec<Field>> {
    let parse = |(field, member): (&syn::Field, Member)| {
        refuse(&field.attrs, "number", "is for variants; fields go by their order, so remove it")?;
        let name = match &member {
            Member::Named(ident) => ident.unraw().to_string(),
            Member::Unnamed(index) => index.index.to_string(),
        };
        Ok(Field { member, ty: field.ty.clone(), life: Life::parse(holder, name, &field.attrs)? })
    };
    fields.iter().zip(fields.members()).map(parse).collect()
}

fn parse_variants<'a>(
    holder: &str,
    declared: impl IntoIterator<Item = &'a syn::Variant>,
) -> Result<Vec<Variant>> {
    let mut variants: Vec<Variant> = Vec::new();
    for variant in declared {
        let advice = "is for fields; nothing can stand in for a variant, so remove it";
        refuse(&variant.attrs, "ignorable", advice)?;
        let life = Life::parse(holder, variant.ident.unraw().to_string(), &variant.attrs)?;
        let next = variants.last().map_or(Some(0), |last| last.number.checked_add(1));
        let Some(number) = parse_number(variant)?.or(next) else {
            let message = "its number would not fit a u32; give it a #[number(N)]";
            return Err(Error::new_spanned(&variant.ident, message));
        };
        if let Some(other) = variants.iter().find(|other| other.number == number) {
            let other = &other.life.place;
            let message = format!("{other} has the number {number} already; give this another");
            return Err(Error::new_spanned(&variant.ident, message));
        }
        let fields = parse_fields(&life.place, &variant.fields)?;
        variants.push(Variant { ident: variant.ident.clone(), number, fields, life });
    }
    Ok(variants)
}

/// From `#[number(N)]`, or else from a discriminant.
fn parse_number(variant: &syn::Variant) -> Result<Option<u32>> {
    let (written, place) = match (find(&variant.attrs, "number")?, &variant.discriminant) {
        (Some(attribute), _) => (attribute.parse_args::<LitInt>(), attribute.to_token_stream()),
        (None, Some((_, value))) => (syn::parse2(value.to_token_stream()), value.to_token_stream()),
        (None, None) => return Ok(None),
    };
    let message = "a variant's number must be a literal that fits a u32, as in #[number(3)]";
    let number = written.and_then(|literal| literal.base10_parse());
    number.map(Some).map_err(|_| Error::new_spanned(place, message))
}

fn parse_version(attribute: &Attribute) -> Result<TokenStream> {
    match &attribute.meta {
        Meta::List(list) if !list.tokens.is_empty() => Ok(list.tokens.clone()),
        _ => {
            let message = "name an `AppVersion` constant, as in #[since(FILTERS)]";
            Err(Error::new_spanned(attribute, message))
        }
    }
}

fn parse_options(attributes: &[Attribute]) -> Result<Options> {
    let mut options = Options { library: quote!(::shardwire), bounds: None };
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("message")) {
        attribute.parse_nested_meta(|option| {
            if option.path.is_ident("crate") {
                options.library =
                    option.value()?.call(syn::Path::parse_mod_style)?.to_token_stream();
            } else if option.path.is_ident("bound") {
                let list;
                parenthesized!(list in option.input);
                let bounds = list.parse_terminated(syn::parse::Parse::parse, Token![,])?;
                options.bounds = Some(bounds.into_iter().collect());
            } else {
                return Err(option.error("write `crate = PATH` or `bound(TYPE: Message, ...)`"));
            }
            Ok(())
        })?;
    }
    Ok(options)
}

fn find<'a>(attributes: &'a [Attribute], name: &str) -> Result<Option<&'a Attribute>> {
    let mut found = attributes.iter().filter(|attribute| attribute.path().is_ident(name));
    match (found.next(), found.next()) {
        (_, Some(second)) => {
            Err(Error::new_spanned(second, format!("#[{name}] is given twice; remove one")))
        }
        (first, None) => Ok(first),
    }
}

fn refuse(attributes: &[Attribute], name: &str, advice: &str) -> Result<()> {
    match find(attributes, name)? {
        Some(attribute) => Err(Error::new_spanned(attribute, format!("#[{name}] {advice}"))),
        None => Ok(()),
    }
}
