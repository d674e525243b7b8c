//! Sums up a shard's ids and sources, so that copies can be compared whatever their segments.

use anyhow::anyhow;
use sha2::{Digest as _, Sha256};
use shardwire::{CallContext, Code, Failure};
use tantivy::schema::Value;
use tantivy::{Searcher, TantivyDocument};

use super::shard::{ID, SOURCE, Shard};
use super::{files, folder, index_failure, still_wanted};
use crate::protocol::Digest;

/// Fails for a shard with a damaged file, even if its ids and sources can still be read, and for one
/// whose disk does not have what the node serves.
pub fn of(shard: &Shard, call: &CallContext) -> Result<Digest, Failure> {
    let opened = files::catch_damage(|| {
        folder::stored_copy_id(&shard.folder)?;
        files::check_contents(shard.snapshot().index(), &shard.folder, call)?;
        shard.served_and_stored()
    });
    // A check that was cancelled says nothing about the files.
    still_wanted(call)?;
    let (served, stored) = opened.map_err(damaged)?;
    let guarded = |snapshot| files::catch_damage(|| Ok(sum_up(snapshot, call))).map_err(damaged)?;
    let digest = guarded(&stored)?;
    let of_served = guarded(&served);
    still_wanted(call)?;
    let is_open_damaged =
        |_| anyhow!("a file that the node has open is damaged, but the disk's are not; restart it");
    if of_served.map_err(is_open_damaged).map_err(damaged)? != digest {
        let cause = anyhow!("its disk has other documents than the node serves; {}", files::ADVICE);
        return Err(damaged(cause));
    }
    Ok(digest)
}

pub fn damaged(error: anyhow::Error) -> Failure {
    Failure::temporary(Code::INTERNAL, format!("{error:#}"))
}

fn sum_up(snapshot: &Searcher, call: &CallContext) -> Result<Digest, Failure> {
    let source = snapshot.schema().get_field(SOURCE).map_err(index_failure)?;
    let (mut sum, mut id) = (0_u128, Vec::new());
    for segment in snapshot.segment_readers() {
        let ids = segment.fast_fields().str(ID).map_err(index_failure)?;
        let ids = ids.ok_or_else(|| index_failure("a segment has no ids"))?;
        let store = segment.get_store_reader(1).map_err(index_failure)?;
        for doc in segment.doc_ids_alive() {
            still_wanted(call)?;
            let document: TantivyDocument = store.get(doc).map_err(index_failure)?;
            let source = document.get_first(source).and_then(|value| value.as_bytes());
            let (Some(ordinal), Some(source)) = (ids.ords().first(doc), source) else {
                return Err(index_failure("a document has no id or no source"));
            };
            id.clear();
            ids.ord_to_bytes(ordinal, &mut id).map_err(index_failure)?;
            sum = sum.wrapping_add(hash(&id, source));
        }
    }
    Ok(Digest { documents: snapshot.num_docs(), sum: sum.to_be_bytes() })
}

fn hash(id: &[u8], source: &[u8]) -> u128 {
    let length = (id.len() as u64).to_be_bytes();
    let hash = Sha256::new_with_prefix(length).chain_update(id).chain_update(source).finalize();
    u128::from_be_bytes(std::array::from_fn(|at| hash[at]))
}
