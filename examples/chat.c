// Streams the answer to one question.
//   cc chat.c -o chat $(pkg-config --cflags --libs strait) -Wl,-rpath,PREFIX/lib
//   ./chat HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" [FLAG...]

#include <stdio.h>
#include <strait/strait.h>

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL QUESTION [FLAG...]\n", argv[0]);
    return 2;
  }
  strait_model* model = NULL;
  strait_request* request = NULL;
  const strait_message question = {"user", argv[2]};

  strait_status status = strait_load(argv[1], (const char* const*)argv + 3, &model);
  if (status == STRAIT_OK) {
    status =
        strait_chat(model, &question, 1, "{\"temperature\": 0, \"max_tokens\": 256}", &request);
  }
  while (status == STRAIT_OK) {
    const strait_event* event = NULL;
    status = strait_next(request, -1, &event);
    if (status == STRAIT_OK && event->kind == STRAIT_EVENT_ANSWER) {
      fwrite(event->text, 1, event->text_size, stdout);
      fflush(stdout);
    }
  }
  if (status == STRAIT_DONE) {
    putchar('\n');
  } else {
    fprintf(stderr, "%s\n", strait_last_error());
  }

  strait_request_free(request);
  strait_model_free(model);
  return status == STRAIT_DONE ? 0 : 1;
}
