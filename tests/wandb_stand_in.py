"""A loopback server that answers the real wandb client, and a reader of its offline files."""

import gzip
import json
import re
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

KEY = "5ec2e7" * 6 + "abcd"
NO_MORE = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
WHEN = "2026-01-01T00:00:00"


def offline_records(path):
    """A 7-byte header, then 32 KiB blocks of fragments: checksum, length, and whether the record ends here."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY, "WANDB_MODE": "online"}
        self.runs, self.lines, self.blobs = {}, defaultdict(dict), {}
        self.artifacts, self.used, self.reports = [], [], []
        self.dies_at = None  # the name of the call from which on nothing is answered
        self.dead = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        if not self.dead:
            super().handle_error(request, client_address)

    def get_history(self, run):
        return [json.loads(line) for _, line in sorted(self.lines[run, "wandb-history.jsonl"].items())]

    def artifact(self, number):
        stored = self.artifacts[int(number)]
        project = {"id": "p", "internalId": "p", "name": stored["projectName"], "entity": {"name": "team"}}
        sequence = {"__typename": "ArtifactSequence", "name": stored["artifactCollectionName"], "project": project}
        blank = dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"])
        return blank | {
            **{"__typename": "Artifact", "id": str(number), "versionIndex": int(number), "state": "COMMITTED"},
            **{"artifactSequence": sequence, "artifactType": {"name": "model"}, "metadata": stored["metadata"]},
            **{"ttlDurationSeconds": -2, "ttlIsInherited": False, "tags": [], "aliases": [], "createdAt": WHEN},
            **{"digest": stored["digest"], "digestAlgorithm": stored.get("digestAlgorithm", "MANIFEST_MD5")},
            **{"size": 1, "fileCount": 1},
        }

    def find(self, name, alias):
        matches = [
            number
            for number, stored in enumerate(self.artifacts)
            if stored["artifactCollectionName"] == name and alias in [f"v{number}", *stored["alias_names"]]
        ]
        return matches[-1] if matches else None

    def answer(self, operation, v):
        v = v | v.get("input", {})
        match operation:
            case "Viewer" | "GetViewer" | "GetDefaultEntity":
                return {"viewer": {"id": "u", "entity": "team", "username": "user", "teams": {"edges": []}}}
            case "ServerFeaturesQuery":
                return {"serverInfo": {"features": []}}
            case "UpsertBucket":
                name = v.get("name") or v["id"]
                run = self.runs.setdefault(name, {})
                run.update({key: value for key, value in v.items() if value is not None})
                project = {"id": "p", "name": run["project"], "entity": {"id": "e", "name": "team"}}
                lines = len(self.get_history(name))
                bucket = {"id": name, "name": name, "displayName": name, "project": project, "historyLineCount": lines}
                return {"upsertBucket": {"bucket": bucket, "inserted": True}}
            case "RunResumeStatus":
                rows = self.get_history(v["name"])
                bucket = {"id": v["name"], "name": v["name"], "historyLineCount": len(rows), "config": "{}"}
                bucket |= {"summaryMetrics": "{}", "eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"}
                bucket |= {"historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]), "wandbConfig": '{"t": 1}'}
                return {"model": {"id": "p", "bucket": bucket if v["name"] in self.runs else None}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/blob/{v['run']}/{name}"} for name in v["files"]]
                return {"createRunFiles": {"runID": v["run"], "uploadHeaders": [], "files": files}}
            case "CreateArtifact":
                self.artifacts.append(v | {"alias_names": [alias["alias"] for alias in v["aliases"]]})
                created = {"id": str(len(self.artifacts) - 1), "state": "PENDING", "artifactSequence": {}}
                return {"createArtifact": {"artifact": created}}
            case "CreateArtifactManifest":
                file = {"id": "f", "uploadUrl": f"{self.url}/blob/{v['artifactID']}/manifest", "uploadHeaders": []}
                return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}
            case "CreateArtifactFiles":
                nodes = [
                    {"uploadUrl": f"{self.url}/blob/{f['artifactID']}/{f['name']}", "artifact": {"id": f["artifactID"]}}
                    for f in v["artifactFiles"]
                ]
                return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}
            case "CommitArtifact":
                return {"commitArtifact": {"artifact": {"id": v["artifactID"], "digest": ""}}}
            case "ArtifactByID":
                return {"artifact": self.artifact(v["id"])}
            case "ArtifactMembershipByName":
                number, membership = self.find(*v["name"].split(":")), None
                if number is not None:
                    artifact = self.artifact(number)
                    membership = {"__typename": "ArtifactCollectionMembership", "id": "m", "versionIndex": number}
                    membership |= {"createdAt": WHEN, "aliases": [], "artifact": artifact}
                    membership |= {"artifactCollection": artifact["artifactSequence"] | {"id": "c"}}
                return {"project": {"artifactCollectionMembership": membership}}
            case "FetchArtifactManifest":
                return {"artifact": {"currentManifest": {"file": {"directUrl": f"{self.url}/blob/{v['id']}/manifest"}}}}
            case "GetArtifactMembershipFileUrls":
                url = f"{self.url}/blob/{self.find(v['collection'], v['alias'])}/model.safetensors"
                node = {"__typename": "File", "name": "model.safetensors", "directUrl": url}
                membership = {"files": {"pageInfo": NO_MORE, "edges": [{"node": node}]}}
                return {
                    "project": {
                        "artifactCollection": {"__typename": "ArtifactSequence", "artifactMembership": membership}
                    }
                }
            case "UseArtifact":
                self.used.append(int(v["artifactID"]))
                return {"useArtifact": {"artifact": self.artifact(v["artifactID"])}}
            case "ProjectInternalId":
                return {"project": {"internalId": "p"}}
            case "GetProjects":
                return {"models": {"pageInfo": NO_MORE, "edges": []}}
            case "CreateProject":
                return {"upsertModel": {"project": {"id": "p", "name": "p"}, "model": None, "inserted": True}}
            case "upsertView":
                self.reports.append(json.loads(v["spec"]))
                project = {"id": "p", "name": v["projectName"], "entityName": v["entityName"]}
                view = {"id": "report", "name": "report", "displayName": v["displayName"], "project": project}
                return {"upsertView": {"view": view | {"spec": v["spec"], "description": ""}}}
        return {"project": None}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers.get("Content-Encoding") == "gzip" else content

    def do_GET(self):
        self.reply(self.server.blobs[unquote(self.path)])

    def do_PUT(self):
        self.server.blobs[unquote(self.path)] = self.body()
        self.reply(b"")

    def do_POST(self):
        server, request = self.server, json.loads(self.body())
        operation = re.search(r"(?:query|mutation) (\w+)", request.get("query", "query file_stream"))[1]
        server.dead |= operation == server.dies_at
        if server.dead:
            return
        for name, chunk in request.get("files", {}).items():
            server.lines[self.path.split("/")[-2], name].update(enumerate(chunk["content"], chunk["offset"]))
        self.reply(json.dumps({"data": server.answer(operation, request.get("variables") or {})}).encode())
