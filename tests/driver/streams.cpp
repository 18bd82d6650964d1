// Streams, events and graphs.
#include <algorithm>
#include <chrono>
#include <utility>

#include "machine.hpp"

using namespace test_driver;

namespace {

constexpr int highest_priority = -5;

point end_of(CUstream stream, const char* asker) {
  const auto found = queue_in_context(stream);
  spoil_capture(*found, asker);
  return {found, found->issued()};
}

void report(bool over) {
  if (!over) throw refusal{CUDA_ERROR_NOT_READY};
}

void release_object(CUuserObject object) {
  if (--object->references != 0) return;
  --the_machine().user_objects;
  the_machine().dead_objects.push_back(object);
  start_callback_thread();
}

CUstreamCaptureStatus status_of(const queue& it) {
  if (!it.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return it.capture_spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return api(__func__, needs_context, [&] {
    *stream = new CUstream_st{make_queue(current_context(), flags != CU_STREAM_NON_BLOCKING),
                              std::clamp(priority, highest_priority, 0)};
    the_machine().streams.insert(*stream);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  return api(__func__, needs_context, [&] {
    *lowest = 0;
    *highest = highest_priority;
  });
}

CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  return api(__func__, needs_context, [&] {
    queue_in_context(stream);
    *priority = stream->priority;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return api(__func__, releases, [&] {
    queue_of(stream);
    the_machine().streams.erase(stream);
    delete stream;
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return api(__func__, needs_context | unsafe_in_capture,
             [&] { report(query(end_of(stream, "a query"))); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return api(__func__, needs_context | unsafe_in_capture, [&] { wait(end_of(stream, "a wait")); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return api(__func__, needs_context, [&] {
    if (event->captured) reject(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a wait for a captured event");
    enqueue(queue_in_context(stream), {.after = event->at});
  });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr flag, cuuint32_t /*value*/,
                             unsigned /*flags*/) {
  return api(__func__, needs_context, [&] {
    enqueue(queue_in_context(stream),
            {.gate = reinterpret_cast<std::uint32_t*>(reach(flag, 4, false))});
  });
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void* data,
                             unsigned /*flags*/) {
  return api(__func__, needs_context, [&] {
    enqueue(queue_in_context(stream),
            {.callback = [=](CUresult status) { callback(stream, status, data); }});
    start_callback_thread();
  });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return api(__func__, none, [&] {
    spoil_capture(*queue_of(stream), "asking for the id");
    *id = queue_of(stream)->id;
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return api(__func__, none, [&] { *context = queue_of(stream)->context; });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return api(__func__, needs_context, [&] {
    *event = new CUevent_st{current_context(), (flags & CU_EVENT_DISABLE_TIMING) == 0};
    ++the_machine().events[current_context()->device][(*event)->timing ? 1 : 0];
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return api_on(stream, __func__, [&] {
    const auto on = queue_in_context(stream);
    if (whole_context(event->context) != whole_context(on->context))
      reject(CUDA_ERROR_INVALID_HANDLE, "an event of another context");
    event->captured = on->capture != nullptr;
    if (event->captured) return violation("an event was recorded into a capture");
    event->seconds = std::make_shared<double>();
    enqueue(on, {.work =
                     [seconds = event->seconds] {
                       *seconds = std::chrono::duration<double>(
                                      std::chrono::steady_clock::now().time_since_epoch())
                                      .count();
                     },
                 .is_event = true});
    event->at = {on, on->issued()};
  });
}

CUresult cuEventDestroy(CUevent event) {
  return api(__func__, releases, [&] {
    --the_machine().events[event->context->device][event->timing ? 1 : 0];
    delete event;
  });
}

CUresult cuEventQuery(CUevent event) {
  return api(__func__, needs_context | unsafe_in_capture, [&] {
    if (event->captured) reject(CUDA_ERROR_CAPTURED_EVENT, "a query of a captured event");
    report(query(event->at));
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return api(__func__, needs_context, [&] {
    if (!start->timing || !end->timing)
      reject(CUDA_ERROR_INVALID_HANDLE, "an event without timing");
    report(query(start->at) && query(end->at));
    *milliseconds = static_cast<float>(1e3 * (*end->seconds - *start->seconds));
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return api(__func__, none, [&] {
    const auto asked = queue_of(stream);
    const auto bars_legacy = [&](const auto& it) {
      return it->blocking && it->capture && it->context == asked->context;
    };
    if (asked == asked->context->legacy && std::ranges::any_of(the_machine().queues, bars_legacy)) {
      throw refusal{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT};
    }
    *status = status_of(*asked);
  });
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* /*id*/,
                                CUgraph* graph, const CUgraphNode** /*dependencies*/,
                                std::size_t* /*count*/) {
  return api(__func__, none, [&] {
    *status = status_of(*queue_of(stream));
    if (graph) *graph = queue_of(stream)->capture;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return api(__func__, needs_context, [&] { queue_of(stream)->capture = new CUgraph_st; });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return api(__func__, needs_context, [&] {
    *graph = std::exchange(queue_of(stream)->capture, nullptr);
    if (std::exchange(queue_of(stream)->capture_spoilt, false))
      throw refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned references,
                            unsigned /*flags*/) {
  return api(__func__, needs_context, [&] {
    *object = new CUuserObject_st{destroy, data, references};
    ++the_machine().user_objects;
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned /*count*/) {
  return api(__func__, releases, [&] { release_object(object); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned /*count*/,
                                 unsigned flags) {
  return api(__func__, needs_context, [&] {
    if (flags != CU_GRAPH_USER_OBJECT_MOVE) ++object->references;
    graph->objects.push_back(object);
  });
}

// An executable graph is a copy of its graph.
CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return api(__func__, needs_context, [&] {
    for (CUuserObject each : graph->objects) ++each->references;
    *executable = reinterpret_cast<CUgraphExec>(new CUgraph_st(*graph));
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return api(__func__, needs_context, [&] {
    for (const auto& step : reinterpret_cast<CUgraph>(executable)->steps)
      enqueue(queue_in_context(stream), {step});
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return api(__func__, needs_context, [&] {
    std::ranges::for_each(graph->objects, release_object);
    delete graph;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return cuGraphDestroy(reinterpret_cast<CUgraph>(executable));
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
