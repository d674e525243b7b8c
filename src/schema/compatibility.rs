//! Finds the changes between two descriptions that would break a peer which has the older.
//!
//! Two nodes may agree on any version that both speak, so at each of those the two must lay out
//! every message alike. What either does at other versions is free.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;

use super::BreakingChange;
use super::model::{Action, At, Definition, Document, Field, Threshold, Type, Variant};

const IF_RENAMED: &str = "if it was only renamed, rename it in the recorded file too";

pub(super) fn breaking_changes(released: &Document, current: &Document) -> Vec<BreakingChange> {
    let mut found = Findings::default();
    let ranges = [
        ("transport", released.transport_versions, current.transport_versions),
        ("application", released.app_versions, current.app_versions),
    ];
    for (kind, [old_min, old_max], [min, max]) in ranges {
        if old_min.max(min) > old_max.min(max) {
            let why = format!(
                "were {old_min} to {old_max} and are {min} to {max}, so released peers cannot \
                 connect; go on speaking one of theirs"
            );
            found.add(&format!("the {kind} versions"), "versions", why);
        }
    }
    for at in shared_versions(released, current) {
        let (seen, waiting, found) = (BTreeSet::new(), Vec::new(), &mut found);
        Comparison { released, current, at, seen, waiting, is_in_key: false, found }.run();
    }
    found.0.into_values().collect()
}

/// One pair of versions for each layout that the two may have to share.
fn shared_versions(released: &Document, current: &Document) -> Vec<At> {
    let transport = |threshold| match threshold {
        Threshold::Transport(version) => Some(version),
        Threshold::Application(_) => None,
    };
    let application = |threshold| match threshold {
        Threshold::Transport(_) => None,
        Threshold::Application(version) => Some(version),
    };
    let [old, new] = [released, current];
    let transports =
        turning_points([(old, old.transport_versions), (new, new.transport_versions)], transport);
    let applications =
        turning_points([(old, old.app_versions), (new, new.app_versions)], application);
    let pairs = applications.iter().flat_map(|&application| {
        transports.iter().map(move |&transport| At { transport, application })
    });
    pairs.collect()
}

/// A release counts as speaking every version that its messages name, since a setting can turn
/// that version on.
fn turning_points(
    sides: [(&Document, [u32; 2]); 2],
    of_kind: impl Fn(Threshold) -> Option<u32>,
) -> BTreeSet<u32> {
    let (mut points, mut lowest, mut highest) = (BTreeSet::new(), 0, u32::MAX);
    for (document, [min, max]) in sides {
        let named = Vec::from_iter(document.thresholds().into_iter().filter_map(&of_kind));
        lowest = lowest.max(min);
        highest = highest.min(named.iter().copied().fold(max, u32::max));
        points.extend(named);
    }
    points.insert(lowest);
    points.retain(|point| (lowest..=highest).contains(point));
    points
}

/// By place and kind, so that a fault which shows at several versions is told once.
#[derive(Default)]
struct Findings(BTreeMap<(String, &'static str), BreakingChange>);

impl Findings {
    fn add(&mut self, place: &str, kind: &'static str, why: String) {
        let change = || BreakingChange { place: place.to_owned(), why };
        self.0.entry((place.to_owned(), kind)).or_insert_with(change);
    }
}

struct Comparison<'a> {
    released: &'a Document,
    current: &'a Document,
    at: At,
    /// The pairs of types that were compared already, since a type may contain itself.
    seen: BTreeSet<(*const Type, *const Type, bool)>,
    /// A list and not recursion, since a description may be a peer's, and nest without a bound.
    waiting: Vec<Pair<'a>>,
    /// That of the pair that is being compared.
    is_in_key: bool,
    found: &'a mut Findings,
}

struct Pair<'a> {
    place: String,
    old: &'a Type,
    new: &'a Type,
    /// Whether it is part of a map's key or a set's item, whose order the receiver checks.
    is_in_key: bool,
}

/// A type as it is laid out at one version, whatever it is called.
enum Layout<'a> {
    /// In order, by their names or their positions.
    Fields(Vec<(String, &'a Type)>),
    Variants(Vec<&'a Variant>),
    /// A tuple or a tuple struct of one, which is sent as that one.
    Wrapper(&'a Type),
    Other,
}

impl<'a> Comparison<'a> {
    fn run(mut self) {
        for (name, old) in &self.released.actions {
            match super::find(self.current, name).filter(|new| new.prefix || !old.prefix) {
                Some(new) => self.action(name, old, new),
                None => {
                    let why = "is gone, but released peers may call it; keep it, or take it out of \
                               the recorded file once none does";
                    self.found.add(&format!("the action {name:?}"), "removed", why.to_owned());
                }
            }
        }
        // A new name may take calls that a released prefix had.
        for (name, new) in &self.current.actions {
            if let Some(old) = super::find(self.released, name) {
                self.action(name, old, new);
            }
        }
        while let Some(Pair { place, old, new, is_in_key }) = self.waiting.pop() {
            self.is_in_key = is_in_key;
            self.compare(&place, old, new);
        }
    }

    fn action(&mut self, name: &str, old: &'a Action, new: &'a Action) {
        if old.kind() != new.kind() {
            let (old, new) = (old.kind(), new.kind());
            let why = format!("was changed from {old} to {new}; give the new one another name");
            return self.found.add(&format!("the action {name:?}"), "retyped", why);
        }
        for ((role, old), (_, new)) in old.messages().zip(new.messages()) {
            self.types(&format!("the {role} of {name:?}"), old, new);
        }
    }

    fn types(&mut self, place: &str, old: &'a Type, new: &'a Type) {
        self.queue(Pair { place: place.to_owned(), old, new, is_in_key: self.is_in_key });
    }

    fn keys(&mut self, place: &str, old: &'a Type, new: &'a Type) {
        self.queue(Pair { place: place.to_owned(), old, new, is_in_key: true });
    }

    fn queue(&mut self, pair: Pair<'a>) {
        if self.seen.insert((ptr::from_ref(pair.old), ptr::from_ref(pair.new), pair.is_in_key)) {
            self.waiting.push(pair);
        }
    }

    fn compare(&mut self, place: &str, old: &'a Type, new: &'a Type) {
        let holder = if let Type::Named(name) = new { name } else { place };
        if self.is_in_key {
            self.ignorable_fields_in_key(holder, old, new);
        }
        match (self.layout(self.released, old), self.layout(self.current, new)) {
            (Layout::Wrapper(old), Layout::Wrapper(new)) => self.types(holder, old, new),
            (Layout::Fields(old), Layout::Fields(new)) => self.fields(holder, &old, &new),
            (Layout::Variants(old), Layout::Variants(new)) => self.variants(holder, &old, &new),
            (Layout::Wrapper(old), _) => self.types(place, old, new),
            (_, Layout::Wrapper(new)) => self.types(place, old, new),
            _ => self.others(place, old, new),
        }
    }

    fn others(&mut self, place: &str, old: &'a Type, new: &'a Type) {
        match (old, new) {
            (Type::Option(old), Type::Option(new))
            | (Type::List(old), Type::List(new))
            | (Type::Packed(old), Type::Packed(new))
            | (Type::Nested(old), Type::Nested(new)) => self.types(place, old, new),
            (Type::Array(old, length), Type::Array(new, same)) if length == same => {
                self.types(place, old, new);
            }
            (Type::Bytes, Type::List(new)) => self.types(place, &Type::U8, new),
            (Type::List(old), Type::Bytes) => self.types(place, old, &Type::U8),
            (Type::Fixed(length), Type::Array(new, same)) if length == same => {
                self.types(place, &Type::U8, new);
            }
            (Type::Array(old, length), Type::Fixed(same)) if length == same => {
                self.types(place, old, &Type::U8);
            }
            (Type::Set(old), Type::Set(new)) => self.keys(place, old, new),
            (Type::Map(old_key, old), Type::Map(new_key, new)) => {
                self.keys(place, old_key, new_key);
                self.types(place, old, new);
            }
            _ if old == new && !matches!(new, Type::Named(_)) => {}
            _ => {
                let why = format!(
                    "was retyped: released peers have {old} where it has {new}, and would misread \
                     it; keep the old type, and add the new one with #[since]"
                );
                self.found.add(place, "retyped", why);
            }
        }
    }

    fn fields(&mut self, holder: &str, old: &[(String, &'a Type)], new: &[(String, &'a Type)]) {
        let value_in = |fields: &[(String, &'a Type)], name: &str| {
            fields.iter().find(|(other, _)| other == name).map(|&(_, value)| value)
        };
        for (name, old) in old {
            match value_in(new, name) {
                Some(new) => self.types(&format!("{holder}::{name}"), old, new),
                None => self.removed(&format!("{holder}::{name}")),
            }
        }
        for (name, _) in new.iter().filter(|(name, _)| value_in(old, name).is_none()) {
            self.added(&format!("{holder}::{name}"));
        }
        let [before, after] = [(old, new), (new, old)].map(|(these, others)| {
            let shared = these.iter().filter(|(name, _)| value_in(others, name).is_some());
            Vec::from_iter(shared.map(|(name, _)| name.as_str())).join(", ")
        });
        if before != after {
            let why = format!(
                "was reordered from ({before}) to ({after}), so released peers would take one \
                 field for another; put the fields back in their order"
            );
            self.found.add(holder, "reordered", why);
        }
    }

    fn variants(&mut self, holder: &str, old: &[&'a Variant], new: &[&'a Variant]) {
        for before in old {
            let place = format!("{holder}::{}", before.name);
            let Some(after) = new.iter().find(|after| after.name == before.name) else {
                self.removed(&place);
                continue;
            };
            if before.number != after.number {
                let (before, after) = (before.number, after.number);
                let why = format!(
                    "was renumbered from {before} to {after}, so released peers would not know \
                     it; give it #[number({before})]"
                );
                self.found.add(&place, "renumbered", why);
            }
            self.types(&place, &before.value, &after.value);
        }
        for after in new.iter().filter(|after| old.iter().all(|before| before.name != after.name)) {
            self.added(&format!("{holder}::{}", after.name));
        }
        let [before, after] = [old, new].map(|variants| variants.iter().map(|it| &it.name));
        let has_same_variants = BTreeSet::from_iter(before.clone()) == after.clone().collect();
        if self.is_in_key && has_same_variants && before.ne(after) {
            let why = "has its variants in another order, and so sorts otherwise as a map's key or \
                       a set's item, which released peers would refuse; put them back in their order";
            self.found.add(holder, "reordered", why.to_owned());
        }
    }

    /// Two keys that differ only in a field that is left out would be sent as the same.
    fn ignorable_fields_in_key(&mut self, holder: &str, old: &'a Type, new: &'a Type) {
        let left_out = |document: &'a Document, of: &'a Type| {
            let fields = match of {
                Type::Named(name) => match &document.types[name] {
                    Definition::Struct(fields) => &fields[..],
                    Definition::Enum(_) => &[],
                },
                Type::Fields(fields) => fields,
                _ => &[],
            };
            let is_left_out = |field: &&Field| field.ignorable && !field.life().covers(self.at);
            BTreeSet::from_iter(fields.iter().filter(is_left_out).map(|field| &field.name))
        };
        for name in &left_out(self.current, new) - &left_out(self.released, old) {
            let why = "is ignorable in a map's key or a set's item, so released peers may get one \
                       key twice; remove #[ignorable]";
            self.found.add(&format!("{holder}::{name}"), "ignorable", why.to_owned());
        }
    }

    fn removed(&mut self, place: &str) {
        let version = self.at.application;
        let why = format!(
            "was removed, but released peers have it at application version {version}; keep it, \
             with #[until] and a version that they do not speak, or {IF_RENAMED}"
        );
        self.found.add(place, "removed", why);
    }

    fn added(&mut self, place: &str) {
        let version = self.at.application;
        let why = format!(
            "is new, but exists at application version {version}, which released peers speak \
             without it; give it #[since] and a version that they do not speak"
        );
        self.found.add(place, "added", why);
    }

    fn layout(&self, document: &'a Document, of: &'a Type) -> Layout<'a> {
        let positional = |items: Vec<&'a Type>| match items[..] {
            [only] => Layout::Wrapper(only),
            _ => Layout::Fields((0..).map(|index: usize| index.to_string()).zip(items).collect()),
        };
        let fields = |fields: &'a [Field]| {
            let present = fields.iter().filter(|field| field.life().covers(self.at));
            match fields.iter().all(Field::is_positional) {
                true => positional(present.map(|field| &field.value).collect()),
                false => Layout::Fields(present.map(|it| (it.name.clone(), &it.value)).collect()),
            }
        };
        match of {
            Type::Unit => Layout::Fields(Vec::new()),
            Type::Tuple(items) => positional(items.iter().collect()),
            Type::Fields(members) => fields(members),
            Type::Named(name) => match &document.types[name] {
                Definition::Struct(members) => fields(members),
                Definition::Enum(variants) => Layout::Variants(
                    variants.iter().filter(|variant| variant.life().covers(self.at)).collect(),
                ),
            },
            _ => Layout::Other,
        }
    }
}
