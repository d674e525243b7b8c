//! From a query's text to its tree, around the places where Tantivy's grammar goes wrong.
//!
//! - It ends a negative number before its exponent, and reads `p:-1e5` as `p:-1 e5`.
//! - It takes tabs and line ends both as spaces and as parts of a field's name, and tries both
//!   readings, so each `NOT` before one can double its work.
//! - It reduces `(b AND b)` to `+b` and drops the brackets, which makes `b` required outside them.
//! - It reads a boost after a comparison as part of the bound, which is refused later. By then a
//!   caret within a range's brackets, which is no boost, would look the same.
//!
//! So the grammar never sees such a sign or caret, a tab or a line end. Where one is part of a value, a
//! stand-in takes its place until [`reveal`] puts it back.

use std::collections::HashSet;

use tantivy::query_grammar::{self, UserInputAst};

/// Each hidden character and its stand-in. Unicode reserves the stand-ins for a program's own use.
const STAND_INS: [(char, char); 5] = [
    ('^', '\u{fdd4}'),
    ('-', '\u{fdd0}'),
    ('\t', '\u{fdd1}'),
    ('\n', '\u{fdd2}'),
    ('\r', '\u{fdd3}'),
];

/// Whether `text` has a character that [`reveal`] would change.
pub fn has_stand_in(text: &str) -> bool {
    text.contains(STAND_INS.map(|(_, stand_in)| stand_in))
}

/// `None` if `text` is no query. The tree's values still have their stand-ins.
pub fn parse(text: &str) -> Option<UserInputAst> {
    if text.trim().is_empty() {
        return Some(UserInputAst::empty_query());
    }
    // The grammar reduces nothing within a boost.
    let boosted = query_grammar::parse_query(&format!("({})^2", hide(text))).ok()?;
    // Anything else comes of a text such as `a) (b`, which closes the bracket around it.
    let UserInputAst::Boost(mut tree, _) = boosted else { return None };
    drop_repeats(&mut tree);
    Some(*tree)
}

/// A value of the tree as the query has it.
pub fn reveal(value: &str) -> String {
    let original = |c| STAND_INS.iter().find(|(_, stand_in)| *stand_in == c).map(|pair| pair.0);
    value.chars().map(|c| original(c).unwrap_or(c)).collect()
}

/// A part that a clause has twice is scored once, except within a boost.
fn drop_repeats(tree: &mut UserInputAst) {
    let UserInputAst::Clause(parts) = tree else { return };
    parts.iter_mut().for_each(|(_, part)| drop_repeats(part));
    let mut earlier = HashSet::new();
    parts.retain(|part| earlier.insert(part.clone()));
}

fn hide(text: &str) -> String {
    let mut hidden = String::with_capacity(text.len());
    let (mut place, mut rest) = (Place::default(), text);
    while let Some(c) = rest.chars().next() {
        if let Some(number) = place.number_with_suffix(rest) {
            hidden.push_str(number);
            rest = &rest[number.len()..];
            place.pass_number();
            continue;
        }
        let stand_in = STAND_INS.iter().find(|(original, _)| *original == c).map(|pair| pair.1);
        rest = &rest[c.len_utf8()..];
        let is_before_number = rest.starts_with(is_of_number);
        match stand_in {
            _ if c.is_whitespace() && place.is_plain() => hidden.push(' '),
            Some(stand_in) if c.is_whitespace() => {
                if place.is_escaped {
                    // The grammar would keep a backslash before a stand-in.
                    hidden.pop();
                }
                hidden.push(stand_in);
            }
            Some(stand_in) if c == '^' && place.within == Within::Range => hidden.push(stand_in),
            Some(stand_in) if c == '-' && place.takes_a_sign() && is_before_number => {
                hidden.push(stand_in);
            }
            _ => hidden.push(c),
        }
        place.pass(c);
    }
    hidden
}

fn is_of_number(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}

/// What the text so far says about its next character.
#[derive(Default)]
struct Place {
    within: Within,
    /// The quote that is open.
    quote: Option<char>,
    is_escaped: bool,
    position: Position,
}

/// What has come since the last part of a clause ended.
#[derive(Clone, Copy, Default, PartialEq)]
enum Position {
    /// Nothing.
    #[default]
    Start,
    /// A `+` or a `-`.
    AfterOccur,
    /// A `<` or a `>`.
    AfterAngle,
    /// A field's colon, or the whole sign of a comparison.
    AtValue,
    /// The letters of `IN`, and then the space after them.
    AfterI,
    AfterIn,
    BeforeSet,
    /// A closing quote, which a slop or a prefix's star may follow.
    AfterQuote,
    /// A boost or a slop. The next part may follow without a space.
    InNumber,
    /// Anything else.
    InWord,
}

/// The grammar knows neither quotes nor escapes in a bound, whether of a range or of a comparison.
#[derive(Clone, Copy, Default, PartialEq)]
enum Within {
    #[default]
    Clause,
    /// `IN [a b]`
    Set,
    /// `[a TO b]`
    Range,
    /// `>=a`, from the first sign to the end of the bound.
    Comparison,
}

impl Place {
    fn is_plain(&self) -> bool {
        !self.is_escaped && self.quote.is_none()
    }

    fn takes_a_sign(&self) -> bool {
        let is_in_brackets = matches!(self.within, Within::Set | Within::Range);
        !self.is_escaped && (is_in_brackets || self.is_at_value())
    }

    fn is_at_value(&self) -> bool {
        matches!(self.position, Position::AfterAngle | Position::AtValue)
    }

    /// The plain negative number that `rest` begins with, if a boost, a slop or a prefix's star
    /// follows it. Its sign stays as it is, since a word would swallow those.
    fn number_with_suffix<'a>(&self, rest: &'a str) -> Option<&'a str> {
        let unsigned = rest.strip_prefix('-').filter(|_| self.is_plain() && self.is_at_value())?;
        let suffix = unsigned.trim_start_matches(is_of_number);
        let mut parts = unsigned[..unsigned.len() - suffix.len()].split('.');
        let is_plain = parts.clone().count() <= 2 && parts.all(|digits| !digits.is_empty());
        let is_boost = suffix.strip_prefix('^').is_some_and(|it| it.starts_with(is_of_number));
        let has_suffix =
            is_boost || (self.within == Within::Clause && suffix.starts_with(['~', '*']));
        (is_plain && has_suffix).then(|| &rest[..rest.len() - suffix.len()])
    }

    /// The grammar ends a negative number as it ends a quoted value.
    fn pass_number(&mut self) {
        *self = Self { position: Position::AfterQuote, ..Self::default() };
    }

    fn pass(&mut self, c: char) {
        let ends_sign = c == '=' && self.position == Position::AfterAngle;
        match self.within {
            Within::Range if matches!(c, ']' | '}') => *self = Self::default(),
            Within::Range => {}
            Within::Comparison if ends_sign || (self.is_at_value() && c.is_whitespace()) => {
                self.position = Position::AtValue;
            }
            Within::Comparison if c.is_whitespace() || "()[]{}\"".contains(c) => {
                self.within = Within::Clause;
                self.pass_outside_bounds(c);
            }
            Within::Comparison => self.position = Position::InWord,
            Within::Clause | Within::Set => self.pass_outside_bounds(c),
        }
    }

    fn pass_outside_bounds(&mut self, c: char) {
        use Position::*;
        let begins_a_part = matches!(self.position, Start | AfterQuote | InNumber);
        let begins_a_value = begins_a_part || matches!(self.position, AfterOccur | AtValue);
        self.position = match (c, self.position) {
            _ if !self.is_escaped && self.quote == Some(c) => {
                self.quote = None;
                AfterQuote
            }
            _ if !self.is_plain() => InWord,
            ('"' | '\'', _) => {
                self.quote = Some(c);
                InWord
            }
            (']', _) => self.enter(Within::Clause, Start),
            _ if self.within == Within::Set => InWord,
            ('[', BeforeSet) => self.enter(Within::Set, InWord),
            ('[' | '{', _) => self.enter(Within::Range, InWord),
            ('<' | '>', _) if begins_a_value => self.enter(Within::Comparison, AfterAngle),
            ('I', _) if begins_a_value => AfterI,
            ('N', AfterI) => AfterIn,
            ('+' | '-', _) if begins_a_part => AfterOccur,
            ('^', _) | ('~', AfterQuote) | ('0'..='9' | '.', InNumber) => InNumber,
            ('*', AfterQuote) => Start,
            (':', _) => AtValue,
            ('(' | ')', _) => Start,
            (_, AfterIn | BeforeSet) if c.is_whitespace() => BeforeSet,
            (_, AtValue) if c.is_whitespace() => AtValue,
            _ if c.is_whitespace() => Start,
            _ => InWord,
        };
        self.is_escaped = c == '\\' && !self.is_escaped;
    }

    fn enter(&mut self, within: Within, position: Position) -> Position {
        self.within = within;
        position
    }
}
