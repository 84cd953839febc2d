//! Content that is larger than a frame.

use super::*;

fn chunk(handle: &str, offset: u64, data: &'static str) -> Upload {
    Upload { handle: handle.into(), offset, data: data.into(), discard: false }
}

fn write_upload(handle: &str, data: &str) -> Write {
    let source = Some(Source::Upload(Uploaded { handle: handle.into(), hash: hash(data) }));
    Write { content: Some(Content { source }), ..write("f", "") }
}

#[tokio::test]
async fn files_of_every_size_go_there_and_back() {
    let execd = Daemon::start();
    execd.call(write("small", "")).await.unwrap();
    for size in [0, 1, 96 << 10, (96 << 10) + 1, MAX_PAYLOAD, MAX_PAYLOAD + 1, 2 * MAX_PAYLOAD, 3 << 20] {
        let (data, path) = (noise(size), &format!("dir/{size}"));
        let written = execd.write_from(path, write(path, ""), &data[..]).await.unwrap().result;
        assert_eq!(
            (written.size, written.hash, written.mode),
            (size as u64, hash(&data), execd.tree.mode("small"))
        );
        assert!(fs::read(execd.tree.path(path)).unwrap() == data);
        assert!(execd.read_all(&fresh_id(), read(path)).await.unwrap().result.data == data);
    }
}

#[tokio::test]
async fn a_retried_write_is_replayed_and_leaves_no_upload_open() {
    let (execd, data) = (Daemon::start(), noise(MAX_PAYLOAD + 1));
    for attempt in 0..70 {
        assert_eq!(execd.write_from("id", write("f", ""), &data[..]).await.unwrap().replayed, attempt > 0);
    }
}

#[tokio::test]
async fn chunks_may_repeat_but_leave_no_gap_and_must_match_their_hash() {
    let execd = Daemon::start();
    for (offset, data, size) in [(0, "ab", 2), (0, "ab", 2), (1, "bcd", 4), (4, "", 4)] {
        assert_eq!(execd.call(chunk("h", offset, data)).await.unwrap().size, size);
    }
    refused(execd.call(chunk("h", 5, "f")).await, Code::InvalidRequest);
    refused(execd.call(chunk("other", 1, "b")).await, Code::NotFound);
    refused(execd.call(chunk("", 0, "a")).await, Code::InvalidRequest);
    assert!(execd.tree.snapshot().is_empty());
    execd.call(write_upload("h", "abcd")).await.unwrap();
    refused(execd.call(write_upload("h", "abcd")).await, Code::NotFound);
    execd.call(chunk("h", 0, "cut")).await.unwrap();
    refused(execd.call(write_upload("h", "cut short")).await, Code::InvalidRequest);
    assert_eq!(execd.tree.read("f"), "abcd");
}

#[tokio::test]
async fn the_reply_to_a_chunk_has_the_hash_so_far() {
    let execd = Daemon::start();
    for (offset, data, whole) in [(0, "ab", "ab"), (1, "bcd", "abcd"), (0, "ab", "abcd")] {
        let hash = execd.call(chunk("h", offset, data)).await.unwrap().hash;
        assert_eq!(hash, blake3::hash(whole.as_bytes()).to_string());
    }
    execd.call(write_upload("h", "abcd")).await.unwrap();
    assert_eq!(execd.call(write_upload("h", "abcd")).await.unwrap_err().details["upload"], "h");
}

#[tokio::test]
async fn open_uploads_are_bounded_until_one_is_discarded() {
    let execd = Daemon::start();
    for handle in 0..limit(&execd, "open_uploads").await {
        execd.call(chunk(&handle.to_string(), 0, "x")).await.unwrap();
    }
    refused(execd.call(chunk("more", 0, "x")).await, Code::Busy);
    execd.call(Upload { discard: true, ..chunk("0", 0, "") }).await.unwrap();
    execd.call(chunk("more", 0, "x")).await.unwrap();
}

#[tokio::test]
async fn a_file_that_changes_between_pages_is_a_conflict() {
    let execd = Daemon::start();
    for size in [1, 3 * MAX_PAYLOAD] {
        execd.tree.write("f", noise(2 * MAX_PAYLOAD));
        let change = |_| {
            execd.tree.write("f", vec![0; size]);
            Ok(())
        };
        refused(execd.read_to(&fresh_id(), read("f"), change).await, Code::Conflict);
    }
}
