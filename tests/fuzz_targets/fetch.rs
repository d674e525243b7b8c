//! The assembly of a fetch, against a plain model of which answers are right.

use bytes::Bytes;
use shardwire::breaker::Breaker;
use shardwire::internals::Assembly;
use shardwire::wire::{self, Decode};

use super::{Choices, all_versions, encode};

pub fn run(input: &[u8]) {
    let mut choices = Choices(input);
    let (asked, is_page) = (1 + choices.below(12) as u64, choices.below(4) == 0);
    let (budget, mut assembly) = (Breaker::new(1 << 20), Assembly::new((), asked as usize));
    let mut position = 0;
    loop {
        // Each number is right unless the input says otherwise.
        let mut is_right = true;
        let mut number = |right: u64, choices: &mut Choices<'_>| {
            let number = if choices.below(16) == 15 { choices.number() } else { right };
            is_right &= number == right;
            number
        };
        let documents: Vec<_> = (0..choices.below(5))
            .map(|_| (choices.below(5) > 0).then(|| choices.bytes(9)))
            .collect();
        let packed = documents.iter().flat_map(|source| {
            [&[source.map_or(0, |source| source.len() as u8 + 1)][..], source.unwrap_or_default()]
                .concat()
        });
        let mut packed: Vec<u8> = packed.collect();
        let is_intact = documents.is_empty() || choices.below(16) < 15;
        if !is_intact && choices.below(2) == 0 {
            packed.push(0);
        } else if !is_intact {
            packed.pop();
        }
        let (hits, end) = ((documents.len(), packed), position + documents.len() as u64);

        let kind = choices.below(3);
        let (pushed, fits) = match kind {
            0 => {
                let chunk = decode(&encode(&((0u32, number(asked, &mut choices)), hits)), &budget);
                (
                    chunk.map(|chunk| assembly.push_chunk(chunk)),
                    position == 0 && (position + 1..asked).contains(&end),
                )
            }
            1 => {
                let chunk =
                    decode(&encode(&((1u32, number(position, &mut choices)), hits)), &budget);
                (
                    chunk.map(|chunk| assembly.push_chunk(chunk)),
                    position > 0 && (position + 1..asked).contains(&end),
                )
            }
            _ => {
                let last = (
                    (number(position, &mut choices), hits),
                    (number(end, &mut choices), Bytes::new()),
                );
                let last = decode(&encode(&last), &budget);
                (
                    last.map(|last| assembly.push_final(last, is_page)),
                    end == asked || (is_page && (1..asked).contains(&end)),
                )
            }
        };
        assert_eq!(budget.used(), 0);
        let Some(pushed) = pushed else { return assert!(!is_intact) };
        assert_eq!(pushed.is_ok(), is_right && fits);
        if pushed.is_err() {
            return;
        }
        let taken: Vec<_> = std::iter::from_fn(|| assembly.take()).collect();
        assert!(
            taken.iter().zip(&documents).all(|(taken, sent)| taken.get() == *sent),
            "a wrong document"
        );
        assert_eq!(
            (taken.len() == documents.len(), assembly.check().is_ok()),
            (is_intact, is_intact)
        );
        if kind == 2 || !is_intact {
            return;
        }
        position = end;
    }
}

fn decode<T: Decode>(bytes: &Bytes, budget: &Breaker) -> Option<T> {
    wire::from_bytes::<T>(bytes, all_versions().last()?, budget)
        .ok()
        .map(|value| value.into_inner())
}
