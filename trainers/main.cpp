#include <quern/trainers/command_line.h>

int main(int argc, char** argv) { return quern::trainers::run_command_line(argc, argv); }
