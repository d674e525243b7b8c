//! One shard as a Tantivy index: its schema, its writes, and reading a document back.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::bail;
use shardwire::bulk::Item;
use shardwire::{Bytes, Code, Failure};
use tantivy::directory::error::LockError;
use tantivy::directory::{Directory, MmapDirectory};
use tantivy::query::{Query, QueryParser};
use tantivy::schema::{
    FAST, Field, INDEXED, IndexRecordOption, STORED, STRING, Schema, TEXT, Value as _,
};
use tantivy::{
    DocAddress, DocSet, Index, IndexReader, IndexSettings, IndexWriter, ReloadPolicy, Searcher,
    TERMINATED, TantivyDocument, TantivyError, Term,
};

use super::{broken, folder, query};
use crate::document::{MAX_ID_BYTES, Object, Value};
use crate::mapping::{FieldType, Mapping};

pub const ID: &str = "_id";

const WRITER_BYTES: usize = 32 << 20;

pub struct Shard {
    /// Tells this copy from any other of the shard.
    pub copy_id: String,
    index: Index,
    reader: IndexReader,
    writer: Mutex<IndexWriter>,
    parser: QueryParser,
    id: Field,
    source: Field,
    text: Field,
}

impl Shard {
    pub fn open(path: &Path, mapping: &Mapping) -> anyhow::Result<Self> {
        let mut schema = Schema::builder();
        let id = schema.add_text_field(ID, STRING | FAST);
        let source = schema.add_bytes_field("_source", STORED);
        let text = schema.add_text_field("_text", TEXT);
        let mut searched = vec![text];
        for (name, kind) in mapping.fields() {
            let field = match kind {
                FieldType::I64 => schema.add_i64_field(name, INDEXED | FAST),
                FieldType::F64 => schema.add_f64_field(name, INDEXED | FAST),
                FieldType::Keyword => schema.add_text_field(name, STRING | FAST),
                FieldType::Text => schema.add_text_field(name, TEXT),
            };
            searched.extend((kind == FieldType::Text).then_some(field));
        }
        folder::prepare_shard(path)?;
        // Hits are read in rank order, which is all over the store, so its blocks are small.
        let settings = IndexSettings { docstore_blocksize: 4096, ..IndexSettings::default() };
        let index = Index::builder()
            .schema(schema.build())
            .settings(settings)
            .open_or_create(MmapDirectory::open(path)?)?;
        let writer = match index.writer_with_num_threads(1, WRITER_BYTES) {
            Err(TantivyError::LockFailure(LockError::LockBusy, _)) => {
                bail!("another node is serving it; stop that one, or use another folder")
            }
            writer => writer?,
        };
        pass_last_commit(&writer)?;
        let (writer, copy_id) = (Mutex::new(writer), folder::copy_id(path)?);
        let reader = index
            .reader_builder()
            .reload_policy(ReloadPolicy::Manual)
            .doc_store_cache_num_blocks(4)
            .try_into()?;
        let parser = QueryParser::for_index(&index, searched);
        Ok(Self { copy_id, index, reader, writer, parser, id, source, text })
    }

    pub fn snapshot(&self) -> Searcher {
        self.reader.searcher()
    }

    pub fn parse(&self, text: &str) -> Result<Box<dyn Query>, Failure> {
        query::parse(&self.parser, text)
    }

    /// Gives each item's outcome. Those that are `Ok` are durable and searchable.
    pub fn store<'a>(
        &self,
        items: impl Iterator<Item = &'a Item>,
        is_json: bool,
        mapping: &Mapping,
    ) -> Vec<Result<(), Failure>> {
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut outcomes, mut written) = (Vec::new(), Ok(()));
        for item in items {
            let built = self.build(item, is_json, mapping);
            outcomes.push(
                built.map_err(|cause| Failure::permanent(Code::INVALID_DOCUMENT, cause)).map(
                    |(id, document)| {
                        if written.is_ok() {
                            writer.delete_term(id);
                            written = writer.add_document(document).map(drop);
                        }
                    },
                ),
            );
        }
        if outcomes.iter().any(Result::is_ok)
            && let Err(error) = written.and_then(|()| self.commit(&mut writer))
        {
            tracing::error!(%error, "a page was not stored");
            // Without this, a delete whose add was lost would go out with the next commit.
            if let Err(error) = writer.rollback().and_then(|_| pass_last_commit(&writer)) {
                tracing::error!(%error, "a shard cannot take writes until the node is restarted");
            }
            outcomes
                .iter_mut()
                .filter(|outcome| outcome.is_ok())
                .for_each(|outcome| *outcome = Err(broken(&error)));
        }
        outcomes
    }

    pub fn source(&self, snapshot: &Searcher, id: &[u8]) -> tantivy::Result<Option<Bytes>> {
        let Ok(id) = str::from_utf8(id) else { return Ok(None) };
        let term = Term::from_field_text(self.id, id);
        for (ordinal, segment) in (0..).zip(snapshot.segment_readers()) {
            let postings =
                segment.inverted_index(self.id)?.read_postings(&term, IndexRecordOption::Basic)?;
            let Some(mut postings) = postings else { continue };
            while postings.doc() != TERMINATED && segment.is_deleted(postings.doc()) {
                postings.advance();
            }
            if postings.doc() != TERMINATED {
                let document: TantivyDocument =
                    snapshot.doc(DocAddress::new(ordinal, postings.doc()))?;
                return Ok(document
                    .get_first(self.source)
                    .and_then(|value| value.as_bytes())
                    .map(Bytes::copy_from_slice));
            }
        }
        Ok(None)
    }

    fn commit(&self, writer: &mut IndexWriter) -> tantivy::Result<()> {
        writer.commit()?;
        // Tantivy syncs the folder before it renames the new `meta.json` into place, but not after.
        self.index.directory().sync_directory()?;
        self.reader.reload()
    }

    fn build(
        &self,
        item: &Item,
        is_json: bool,
        mapping: &Mapping,
    ) -> Result<(Term, TantivyDocument), String> {
        let id = str::from_utf8(item.id()).ok().filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
        let id = id.ok_or(format!("its id is not UTF-8 of 1 to {MAX_ID_BYTES} bytes"))?;
        let line = str::from_utf8(item.source()).map_err(|_| "it is not UTF-8")?;
        let mut document = TantivyDocument::new();
        document.add_text(self.id, id);
        document.add_bytes(self.source, item.source());
        if is_json {
            let schema = self.index.schema();
            for (name, value) in Object::parse(line)?.values(mapping)? {
                let field = name.and_then(|name| schema.get_field(name).ok()).unwrap_or(self.text);
                match value {
                    Value::I64(number) => document.add_i64(field, number),
                    Value::F64(number) => document.add_f64(field, number),
                    Value::Text(text) => document.add_text(field, text),
                }
            }
        } else {
            document.add_text(self.text, line);
        }
        Ok((Term::from_field_text(self.id, id), document))
    }
}

/// A new or rolled-back writer gives its first operation the number of the last commit. A merge
/// would take a delete with that number for committed, and drop a document before it is replaced.
fn pass_last_commit(writer: &IndexWriter) -> tantivy::Result<()> {
    writer.run([]).map(drop)
}
